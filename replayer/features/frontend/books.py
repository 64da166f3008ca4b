"""Check the frontend as a whole: it raises nothing, aborts what it has ended, keeps nothing, and counts truly."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from vllm_trace.engine.frontend.records import Logged, Threw, TurnedAway
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.prometheus import SERVED, Prometheus
from vllm_trace.replayer.features.frontend.streams import Stream
from vllm_trace.replayer.state.run_state import RunState

RAISES_NOTHING = Rule("ledger", "The frontend raises no exception over a request that it has accepted")
ACCEPTED = Rule("ledger", "The core takes each request that the frontend has accepted")
ABORTS = Rule("lifetime", "A request that the frontend ends is aborted in the core")
FORGETS = Rule("ledger", "The frontend keeps nothing of a request whose stream has ended")
STREAM_ENDS = Rule("stall", "A client's stream ends once the core has nothing more for it")
NOT_NEGATIVE = Rule("metrics", "No count that the frontend logs is negative")
COUNTED = Rule("metrics", "The frontend logs each token and each finished request once")


class Books:
    def __init__(self, state: RunState, streams: Sequence[Stream]) -> None:
        self._state, self._streams = state, streams
        self.aborted: set[str] = set()
        """The ids that the frontend has told the core to abort."""
        self.prometheus = Prometheus(streams)
        self._num_tokens, self._finished = 0, Counter[tuple[str, int]]()

    def on_an_exception(self, threw: Threw) -> None:
        form = f"{threw.type} in {threw.function}"
        self._state.report(RAISES_NOTHING.broken_as(form), None, f"it raises {form}: {threw.message}")

    def on_a_refusal(self, refusal: TurnedAway) -> None:
        if not refusal.can_be_sent_again:
            self._state.report(ACCEPTED, refusal.request_id, f"the core's input thread raises {refusal.message}")

    def on_statistics(self, logged: Logged) -> None:
        for name, count in (it for it in logged.counts if it[1] < 0):
            self._state.report(NOT_NEGATIVE.broken_as(name), None, f"{name} is {count}")
        self._num_tokens += logged.num_generation_tokens
        self._finished.update(logged.finished)

    def check_the_gauges(self) -> None:
        """When the frontend is at rest."""
        for name, message in self.prometheus.wrong_gauges(self._state.probe.frontend.metrics(only_gauges=True)):
            self._state.report(SERVED.broken_as(name), None, message)

    def check_the_aborts(self, stream: Stream) -> None:
        """When the frontend is at rest."""
        for choice in stream.choices if not stream.send.resumable else ():
            is_settled = choice.answer.has_ended_in_the_core or choice.request_id in self.aborted
            if choice.request_id and (stream.has_left or choice.end) and not is_settled:
                why = "its client has left" if stream.has_left else "its stream has ended"
                self._state.report(ABORTS, choice.request_id, f"{why}, and the core is not told")

    def check_the_end(self, kept: Iterable[tuple[str, str]]) -> None:
        """After the last drain. `kept` are the ended ids that the frontend still has, each with its place."""
        state = self._state
        for stream in self._streams:
            in_the_core = [it.request_id for it in stream.choices if it.request_id in state.lives.open]
            if stream.is_open and not (in_the_core or stream.takes_input):
                request_id = stream.choices[0].request_id or stream.send.id
                state.report(STREAM_ENDS, request_id, "its stream is still open, and the core has no request of its")
            elif in_the_core and not (stream.is_open or state.probe.has_work or state.probe.paused):
                state.report(
                    ABORTS.broken_as("it stays"), in_the_core[0], "its stream has ended, and the core keeps it"
                )
        for request_id, place in kept:
            state.report(FORGETS, request_id, f"it is still in {place}")
        if all(it.is_predictable for it in self._streams) and not state.findings:
            self._check_the_counts()

    def _check_the_counts(self) -> None:
        """An abort from the frontend's side is not logged, nor is an error by every release."""
        answers = [(len(it.send.prompt), choice.answer) for it in self._streams for choice in it.choices]
        if any(it.finish_reason == "error" for _, it in answers):
            return
        if (tokens := sum(len(it.tokens) for _, it in answers)) != self._num_tokens:
            self._state.report(COUNTED, None, f"it has logged {self._num_tokens} generated tokens, of {tokens}")
        true = Counter((it.finish_reason, length) for length, it in answers if it.finish_reason not in (None, "abort"))
        logged = Counter({key: it for key, it in self._finished.items() if key[0] != "abort"})
        for reason, length in sorted(it for it in {*true, *logged} if true[it] != logged[it]):
            message = f"it has logged {logged[reason, length]} requests of {length} tokens that end with {reason!r}"
            self._state.report(COUNTED.broken_as("requests"), None, f"{message}, of {true[reason, length]}")
        frontend, outputs = self._state.probe.frontend, (output for _, it in answers for output in it.outputs)
        if not self._state.findings and all(it.token_ids and it.finish_reason != "abort" for it in outputs):
            for name, message in itertools.islice(self.prometheus.wrong_sums(frontend.metrics(), frontend.seconds), 1):
                self._state.report(SERVED.broken_as(name), None, message)
