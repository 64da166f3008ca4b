"""The viewer's access to a run's times and text. They take a pass over the trace, so they are read when needed."""

import contextlib
import re
import sys
import threading
import time
from typing import TYPE_CHECKING

from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.events import HAS_REPLAY_TIMES
from vllm_trace.traces.format.layout import write_atomically
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.requests import LifeKey
from vllm_trace.tui.position import Choice
from vllm_trace.tui.text import joined, name_of

if TYPE_CHECKING:  # NumPy would delay the first screen
    from vllm_trace.traces.activity.requests import Request
    from vllm_trace.traces.activity.run import Run
    from vllm_trace.traces.activity.stats import Stats
    from vllm_trace.traces.activity.tokenizer import Tokenizer

QUESTION = re.compile(r"(?:--)?(find|at|slowest)(?:\s+(.*))?", re.DOTALL)
_MOST_LISTED = 400
_OVERVIEW = "overview.json"
_SWITCH_SECONDS = 1e-4
"""A pass takes the GIL back after each call of NumPy or Arrow. By default a busy thread makes it wait 5 ms."""


class Activity:
    def __init__(self, journal: Journal, tokenizer: "Tokenizer | None" = None) -> None:
        """Without a tokenizer, the model's is looked for when text is first needed."""
        self._journal, self._tokenizer = journal, tokenizer
        self._run: Run | None = None
        self._reading = threading.Lock()

    @property
    def has_a_wall_clock(self) -> bool:
        trace = self._journal.trace
        return trace is not None and "title" not in trace.header and not trace.header.get(HAS_REPLAY_TIMES)

    def _trace(self) -> Trace:
        """One of its own, since another thread may read it."""
        if (trace := self._journal.trace) is None:
            raise InputError("That needs the whole run, which is still being replayed.")
        return Trace(trace.path, trace.stream)

    def run(self) -> "Run":
        """It is read again if the recording has grown."""
        from vllm_trace.traces.activity.run import Run

        with self._reading:
            if self._run is None or self._journal.is_recording:
                usual = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_SECONDS)
                try:
                    self._run = Run(self._trace(), with_load=True)
                finally:
                    sys.setswitchinterval(usual)
            return self._run

    def read_ahead(self) -> None:
        """Read the run in the background, while the viewer starts."""

        def read() -> None:
            with contextlib.suppress(Exception):  # whoever needs the run meets the error again, and reports it
                self.run()

        journal = self._journal
        if journal.trace is not None and not journal.is_recording and not (journal.folder / _OVERVIEW).exists():
            threading.Thread(target=read, daemon=True).start()

    def stats(self, points: int, findings: list[int]) -> "Stats":
        """The latest are kept in the journal's folder, which is another one once the trace has changed."""
        import msgspec

        from vllm_trace.traces.activity.stats import Stats, stats_of

        file, key = self._journal.folder / _OVERVIEW, repr((points, findings, time.tzname, time.timezone))
        if self._journal.is_recording:
            return stats_of(self.run(), points, findings)
        with contextlib.suppress(OSError, KeyError, msgspec.MsgspecError):
            return msgspec.json.decode(file.read_bytes(), type=dict[str, Stats])[key]
        stats = stats_of(self.run(), points, findings)
        with contextlib.suppress(OSError):
            write_atomically(file, msgspec.json.encode({key: stats}))
        return stats

    def time_of(self, step: int) -> str:
        """The time of day, once the run has been read."""
        iso = self._run.time_of(step) if self._run is not None and step <= self._run.last_step else None
        return iso[11:23] if iso else ""

    def tokenizer(self) -> "Tokenizer | None":
        from vllm_trace.traces.activity.tokenizer import tokenizer_for

        self._tokenizer = self._tokenizer or tokenizer_for(self._trace())
        return self._tokenizer

    def request(self, life: LifeKey) -> "Request":
        from vllm_trace.traces.activity.requests import describe

        run = self.run()
        numbers = [n for n, it in enumerate(zip(run.requests.ids, run.requests.uses, strict=True)) if it == life]
        for request in describe(run, numbers, self.tokenizer()):
            return request
        raise InputError(f"{name_of(life)} never reached the scheduler.")

    def choices(self, question: str, argument: str) -> list[Choice]:
        """For `find TEXT`, `at TIME` or `slowest N`."""
        from vllm_trace.traces.activity import queries
        from vllm_trace.tui.activity.words import duration

        step = None
        if question == "find":
            run, numbers = queries.with_text(self._trace(), self.tokenizer(), argument.strip("\"'"))
        elif question == "at":
            numbers = queries.at_a_time(run := self.run(), argument)
            step = run.step_at(queries.span_of(run, argument)[0])
        elif re.fullmatch("[0-9]{0,9}", argument):
            numbers = queries.by_latency(run := self.run())[: min(int(argument or 10), _MOST_LISTED)]
        else:
            raise InputError(f"{argument!r} is no number. Ask as in: slowest 5.")
        if not numbers:
            raise InputError(
                "No request has that text." if question == "find" else "No request was in the server then."
            )
        choices, it = list[Choice](), run.requests
        for number in numbers[-_MOST_LISTED:]:
            life, first = (it.ids[number], it.uses[number]), int(it.submit_step[number]) + 1
            took = duration(float(min(it.end_us[number], run.last_us) - it.arrival_us[number]) / 1e6)
            arrived = (run.clock.iso(it.arrival_us[number]) or "")[11:23]
            line = joined((f"step {first:<7,} {arrived} {took:>9}  ", "dim"), name_of(life))
            choices.append((line, (max(first, step or 0), life)))
        return choices
