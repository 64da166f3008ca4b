"""Redact a trace, and prove by replaying both that the copy ends as the original does.

A checkpoint holds tokens and their hashes in objects that only vLLM understands, so none is ever copied. Where the
failure is replayed from one, the run is first made anew from the requests that were live there.
"""

import itertools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vllm_trace.engine.provision import cache
from vllm_trace.replayer.results import Result
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.writer import StreamWriter, new_trace
from vllm_trace.traces.ranks import whole_ranks
from vllm_trace.traces.redaction.redactor import Redactor


@dataclass(frozen=True)
class Redacted:
    proven: bool
    reason: str
    original: Result
    redacted: Result


def redact(
    trace: Trace,
    target: Path,
    replay: Callable[[Trace], Result],
    start_over: Callable[[Trace, Path], None],
    *,
    every_rank: bool,
) -> Redacted:
    """`start_over` saves a run that begins with a fresh engine and the live requests of a checkpoint."""
    with new_trace(target) as folder, cache.scratch_folder() as scratch:
        original, source, how = replay(trace), trace, ""
        streams = _ranks(trace) if every_rank else []
        if not streams and (trace.origins()[0].is_checkpoint or _lies_behind_a_gap(trace, original)):
            source, how = _started_over(trace, scratch / "anew", start_over), _ANEW
        key = os.urandom(16)
        for stream in streams or [source]:
            _write(stream, folder, key)
        copy = replay(Trace(folder))
    if original.outcome == "unknown" and (copy.outcome, copy.exact) == ("unknown", True) and original.exact:
        return Redacted(False, f"Both replay exactly as far as they go. {original.reason}{how}", original, copy)
    if not copy.exact or "unknown" in (original.outcome, copy.outcome) or copy.signature != original.signature:
        return Redacted(False, f"The original: {original.reason} The copy: {copy.reason}{how}", original, copy)
    same = "fails in the same way" if copy.failure else "is clean too"
    return Redacted(True, f"The copy {same}. {copy.reason}{how}", original, copy)


_ANEW = " It starts over with the requests that were live at a checkpoint, so its steps are not the recorded ones."


def _ranks(trace: Trace) -> list[Trace]:
    """Empty unless they can be replayed together."""
    try:
        return whole_ranks(trace) if trace.header.get("data_parallel") else []
    except CannotJudge:
        return []


def _lies_behind_a_gap(trace: Trace, original: Result) -> bool:
    if original.first_step == trace.origins()[0].steps_before + 1:
        return False
    return any(isinstance(it.event, ev.Gap) and it.step < original.first_step for it in trace.events())


def _started_over(trace: Trace, folder: Path, start_over: Callable[[Trace, Path], None]) -> Trace:
    with new_trace(folder):
        start_over(trace, folder)
    return Trace(folder)


def _write(trace: Trace, folder: Path, key: bytes) -> None:
    """Up to the first gap or damage."""
    writer, redactor = StreamWriter(folder), Redactor(key)
    try:
        for stamped in itertools.takewhile(lambda it: not isinstance(it.event, ev.Resume), trace.events()):
            writer.add(stamped._replace(event=redactor.redact(stamped.event)))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, StopIteration) as error:
        for stream in folder.glob("engine-*"):
            shutil.rmtree(stream)
        raise InputError(f"an event of {trace.path} is malformed, and can't be redacted.") from error
    if trace.damage is not None:
        writer.add(stamped._replace(event=ev.Gap("the original is damaged here")))
    writer.close()
