"""Choose the checkpoint from which a recording is replayed.

A known failure is looked for from the checkpoint before it, and then from earlier ones. A recording with no known
failure is replayed whole, because only then can it be called clean.
"""

from collections.abc import Callable, Iterator

from vllm_trace.engine.replayed_code import is_worker
from vllm_trace.replayer.compare.runs import CompletedJob
from vllm_trace.replayer.failure import INVALID_ID, Finding
from vllm_trace.replayer.protocol import Recording, Run
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.format.layout import Origin
from vllm_trace.traces.format.reader import LiveFinding, Trace
from vllm_trace.traces.limits import Damaged


class StartPoints:
    def __init__(self, trace: Trace, from_step: int | None) -> None:
        self._trace, self._all = trace, trace.origins()
        self._is_chosen, self._live_findings = from_step is not None, trace.live_findings()
        self._crash = trace.crash() if len(self._all) > 1 else None
        self._sought: LiveFinding | None = None
        if from_step is not None and from_step < 1:
            raise InputError(f"steps are numbered from 1, so there is no step {from_step} to start from.")
        step = from_step or self._first_trouble()
        self._first = max((n for n, it in enumerate(self._all) if it.steps_before < step), default=0)

    def _first_trouble(self) -> int:
        """A finding counts towards a crash if it is about the same request, or came just before."""
        crash = self._crash
        if crash is None:
            self._sought = next(iter(self._live_findings), None)
            return self._sought.step if self._sought else 1
        recent = self._all[-2].segment
        victim = crash.request_id
        related = (it.step for it in self._live_findings if it.segment >= recent or (victim and it.request == victim))
        return min([self._all[-1].steps_before + 1, *related])

    def _recording(self, index: int, until: int | None = None) -> Recording:
        return Recording(str(self._trace.path.absolute()), self._trace.stream, self._all[index], until)

    def one_part(self) -> Recording:
        """From the chosen checkpoint to the next, and the segment after that, in which its last batches land."""
        return self._recording(self._first, next((it.segment for it in self._all[self._first + 1 :]), None))

    def before(self, recording: Recording) -> Iterator[Recording]:
        """The same recording from ever earlier checkpoints, twice as far back each time."""
        index, stride = self._all.index(recording.origin), 1
        while index > 0 and not self._is_chosen:
            index, stride = max(index - stride, 0), 2 * stride
            yield self._recording(index, recording.until)

    def replay(self, exactly: Callable[[Recording], CompletedJob]) -> CompletedJob:
        if self._is_chosen or (self._crash is None and self._sought is None):
            return self._part_by_part(self._first, exactly)
        start = self._recording(self._first, self._sought.segment + 1 if self._sought else None)
        candidates = [start, *self.before(start)]
        request = self._crash.request_id if self._crash else self._sought.request if self._sought else None
        while len(candidates) > 1 and self._is_no_use(candidates[0].origin, candidates[1].origin, request):
            del candidates[0]
        done = exactly(candidates[0])
        for earlier in candidates[1:]:
            if not self._wants_more(done.run):
                break
            try:
                longer = exactly(earlier)
            except CannotJudge:
                continue
            if longer.run.last_step < done.run.last_step:
                break  # a gap is in the way
            done = longer
        return self._part_by_part(0, exactly) if self._sought and done.run.failure is None else done

    def _is_no_use(self, origin: Origin, earlier: Origin, request: str | None) -> bool:
        """It is damaged, or the failing request is older than it and nothing is missing since the earlier one."""
        try:
            inherited = self._trace.checkpoint(origin.segment).inherited
        except Damaged:
            return True
        if not any(isinstance(it.event, ev.Submit) and it.event.request_id == request for it in inherited):
            return False
        return not self._trace.has_a_gap(earlier.segment, origin.segment)

    def _wants_more(self, run: Run) -> bool:
        if run.fidelity.gap is not None and run.failure is None and self._crash is not None:
            return False
        if run.fidelity.divergence is not None or run.fidelity.inherited:
            return True
        if self._sought is not None:
            return not any(it.rule == self._sought.rule for it in run.findings)
        # A rebuilt worker lacks whatever had gone wrong in the recorded one.
        recorded = run.fidelity.crash if run.obstacle and run.runner else None
        return recorded is not None and (is_worker(recorded.file or "") or bool(INVALID_ID.search(recorded.message)))

    def _part_by_part(self, index: int, exactly: Callable[[Recording], CompletedJob]) -> CompletedJob:
        """Replay across gaps. A gap keeps a recording from being clean, but not from failing later."""
        first = done = exactly(self._recording(index))
        while _may_go_on(done.run):
            later = (n for n, it in enumerate(self._all) if n > index and it.steps_before >= done.run.last_step)
            if not (index := next(later, 0)):
                break
            done = exactly(self._recording(index))
        return done if done.run.failure else first

    def notes(self, done: CompletedJob) -> Iterator[Finding]:
        """What the user has to know about where this run began."""
        assert isinstance(done.job.input, Recording)
        origin, run, first = done.job.input.origin, done.run, self._all[0]
        if unrecorded := ", ".join(self._trace.header.get("unrecorded", ())):
            words = f"the recorded vLLM has parts that were not recorded, so a replay may diverge: {unrecorded}"
            yield Finding.warning("Every input of the engine is recorded", words)
        if origin.is_checkpoint:
            words = f"the replay began at the checkpoint before step {run.first_step:,}: KV from before is trusted"
            if not done.job.is_exact:
                words += ", and other code starts over with the live requests"
            elif run.runner:
                words += ", and the worker was rebuilt from the live requests"
            if origin != first:
                words += f". --from {first.steps_before + 1} replays all"
            yield Finding.warning("A replay begins at the engine's start-up", words)
        for request in sorted(run.fidelity.inherited):
            where = "the checkpoint" if self._is_chosen and origin != first else "the window that was kept"
            words = f"it began before step {run.first_step:,}, so the cause may lie before {where}"
            yield Finding.warning("A failure's requests begin within the replay", words, 0, request)
        for it in [it for it in self._live_findings if not run.first_step <= it.step <= run.last_step][:1]:
            words = f"while the server ran, a check broke here too: {it.rule}. See it with --from {it.step}"
            yield Finding.warning("One failure is replayed at a time", words, it.step, it.request)


def _may_go_on(run: Run) -> bool:
    """Whether the run stopped at a gap, or at a fault outside the replayed code, which the engine may have survived."""
    if run.failure or run.fidelity.divergence:
        return False
    return run.fidelity.crash is not None if run.obstacle else bool(run.fidelity.gap or run.fidelity.truncated)
