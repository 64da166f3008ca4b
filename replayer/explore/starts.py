"""From an input of any length to a scenario to start from: as few of its requests as still fail in the same way.

A recording's actions are held to their causes while the others are left out, so a request that had to queue behind
them is still met in the same state.
"""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.attempts import attempt
from vllm_trace.replayer.bisect import Ran
from vllm_trace.replayer.engines import Engine, Engines
from vllm_trace.replayer.explore.cases import Played, Rules, playing, signature_of
from vllm_trace.replayer.jobs import Job, Recording
from vllm_trace.replayer.plan import Plan
from vllm_trace.replayer.transcript import Transcript
from vllm_trace.replayer.trials import Options, RecordingTrial
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.layout import Origin
from vllm_trace.traces.reader import Trace
from vllm_trace.traces.scenario import Load, Scenario

FEW = 16
"""A scenario with no more requests is taken as it is."""


@dataclass(frozen=True)
class Start:
    played: Played
    rules: Rules


class Beginning:
    """The input's own run."""

    def __init__(self, engines: Engines, name: EngineName, source: Trace | Scenario, options: Options) -> None:
        self._source, self._folder = source, tempfile.TemporaryDirectory(prefix="vllm-trace-")
        self.engine: Engine = engines.get(name, options.patches)
        if isinstance(source, Trace):
            self.ran: Ran = RecordingTrial(engines, options, source).transcribed(name)
        else:
            is_long = len(source.ids()) > FEW or any(isinstance(it, Load) for it in source.script)
            job = Job(source, worker=options.worker is not False, transcribe=True)
            job = replace(job, make_plan=True, output=self._folder.name, checkpoint_every=2**62) if is_long else job
            self.ran = attempt(self.engine, job, "Running the scenario", worker_is_optional=options.worker is None)
        self.rules = Rules(self.ran.job.worker, triton=self.ran.job.triton)

    @property
    def transcript(self) -> Transcript:
        if not isinstance(found := self.ran.run.transcript, Transcript):
            raise CannotJudge(f"this engine can't be written as a scenario: {found}.")
        return found

    @property
    def whole(self) -> Scenario:
        return self._source if isinstance(self._source, Scenario) else self.transcript.scenario

    def smallest_start(self) -> Start:
        """For a run that failed. Raises `CannotJudge` if no scenario fails as it did."""
        wanted = signature_of(self.ran.run)
        for scenario in self._candidates():
            if (played := self.play(scenario, self.rules)).signature == wanted:
                return Start(played, self.rules)
            # A recording that was cut off before the crash that its finding leads to.
            if played.signature and wanted.exception is None and played.signature.rule == wanted.rule and self._is_cut:
                return Start(played, self.rules)
        lenient = replace(self.rules, lenient=True)
        if (again := self.play(self.whole, lenient)).signature == wanted:
            return Start(again, lenient)
        omitted = " and ".join(self.transcript.omitted)
        instead = again.obstacle or ("fails in another way" if again.failure else "is clean")
        raise CannotJudge(
            f"as a scenario this run does not fail as it did: it {instead.rstrip('.')}."
            + f" A scenario can't hold {omitted}." * bool(omitted)
            + " `trace redact` keeps a failure that a scenario can't."
        )

    def play(self, scenario: Scenario, rules: Rules) -> Played:
        played: Played = self.engine.do(playing("play", scenario, rules))
        return played

    @property
    def _is_cut(self) -> bool:
        return isinstance(self._source, Trace)

    def _candidates(self) -> Iterator[Scenario]:
        run, job = self.ran.run, self.ran.job
        recording = (
            job.input
            if isinstance(job.input, Recording)
            else Recording(self._folder.name, "engine-0", Origin(1, 0, False))
        )
        plan = run.plan or recording.plan
        others = [it for it in self.transcript.by_recency if it not in run.named_requests] if plan else []
        count = int(not run.named_requests)
        while plan is not None and count < len(others):
            part = replace(recording, plan=_only(plan, {*run.named_requests, *others[:count]}))
            doing = f"Trying {len(run.named_requests) + count:,} of {len(self.transcript.by_recency):,} requests"
            told = self.engine.run(Job(part, worker=False, transcribe=True), doing, quiet=True).transcript
            if isinstance(told, Transcript):
                yield told.scenario
            count = 2 * count or 1
        yield self.whole


def _only(plan: Plan, ids: Collection[str]) -> Plan:
    return replace(
        plan,
        cues=[it for it in plan.cues if it.request_id is None or it.request_id in ids],
        speeches={life: it for life, it in plan.speeches.items() if life[0] in ids},
        answers={key: it for key, it in plan.answers.items() if key[1] is None or key[1][0] in ids},
        failed_blocks={},
    )
