"""Turn an input of any length into a scenario to start shrinking from, with as few requests as still fail in that way.

Requests are left out under the guided driver. A request that had to queue behind them then runs sooner, and its abort
or update still finds it at the same point.
"""

import itertools
import tempfile
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, replace

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.replayer.cases.records import PLAY, CaseResult, PlayOptions
from vllm_trace.replayer.compare.inputs import Options, RecordingReplay
from vllm_trace.replayer.compare.runs import CompletedJob, run_on
from vllm_trace.replayer.drivers.plan import Plan
from vllm_trace.replayer.drivers.scripted import EXPECTED
from vllm_trace.replayer.failure import Finding, Signature
from vllm_trace.replayer.observers.transcript import Transcript
from vllm_trace.replayer.pool.engines import Engine, Engines
from vllm_trace.replayer.protocol import Effects, Job, Recording, Run
from vllm_trace.replayer.shrink.private_text import without_private_text
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.removers import with_a_real_connector
from vllm_trace.traces.scenario.renaming import renamed, tokens_of
from vllm_trace.traces.scenario.schema import Load, Scenario

FEW = 16
"""A scenario with no more requests is taken as it is."""


@dataclass(frozen=True)
class Start:
    played: CaseResult
    rules: PlayOptions
    left_out: Finding | None = None
    """The input's first finding, if the crash comes without it."""
    old_tokens: Set[int] = frozenset()


class InputRun:
    """The input's own run, with its transcript."""

    def __init__(self, engines: Engines, name: EngineName, source: Trace | Scenario, options: Options) -> None:
        self._engines, self._source, self._options = engines, source, options
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-trace-")
        self.engine: Engine = engines.get(name, options.patches, options.code)
        if isinstance(source, Trace):
            self.done: CompletedJob = RecordingReplay(engines, options, source).transcribed(name)
        else:
            job = Job(source, options.worker is not False).collecting(transcript=True)
            if len(source.ids()) > FEW or _has_a_workload(source):
                job = replace(job.collecting(plan=True), effects=Effects(self._folder.name, checkpoint_every=2**62))
            self.done = run_on(self.engine, job, "Running the scenario", may_drop_worker=options.worker is None)
        self.rules = PlayOptions(self.done.job.worker)

    @property
    def transcript(self) -> Transcript:
        if self.done.run.transcript is None:
            raise CannotJudge(f"this engine can't be written as a scenario: {self.done.run.why_no_transcript}.")
        return self.done.run.transcript

    @property
    def whole(self) -> Scenario:
        """The whole input as a scenario, with a workload's requests written out."""
        source = self._source
        if isinstance(source, Trace):
            return self.transcript.scenario
        return replace(source, script=self.transcript.scenario.script) if _has_a_workload(source) else source

    def play(self, scenario: Scenario, rules: PlayOptions) -> CaseResult:
        played: CaseResult = self.engine.call(PLAY, scenario, rules)
        return played

    def smallest_start(self) -> Start:
        """For a run that failed, with new tokens and names. Raises `CannotJudge` if no scenario fails as it did."""
        if self.done.run.signature == Signature(None, EXPECTED.words):
            raise CannotJudge("only an `expect` fails, as it does in any run that is too short. Take that line out.")
        start = self._narrowed()
        tokens = tokens_of(self.whole) | tokens_of(start.played.scenario)
        played = self.play(renamed(start.played.scenario, tokens), start.rules)
        if played.signature != start.played.signature:
            raise CannotJudge(
                "it fails only with its own tokens, which are never given away. `trace export` keeps them."
            )
        played = without_private_text(played, lambda it: self.play(it, start.rules))
        return replace(start, played=played, old_tokens=tokens)

    def _narrowed(self) -> Start:
        run, source, lenient = self.done.run, self._source, replace(self.rules, lenient=True)
        crash = _the_crash_alone(run)
        tries = ((it, self.rules) for it in self._parts(crash.named_requests))
        everything = itertools.chain(tries, [(self.whole, self.rules), (self.whole, lenient)])
        for scenario, rules in ((it, rules) for told, rules in everything for it in self._with_either_connector(told)):
            played = self.play(scenario, rules)
            if self._fails_as(played, run):
                return Start(played, rules)
            if self._fails_as(played, crash):
                return Start(played, rules, left_out=run.findings[0])
        if isinstance(source, Trace) and source.origins()[0].steps_before + 1 < run.first_step:
            whole = InputRun(self._engines, self.engine.name, source, replace(self._options, from_step=1))
            if whole.done.run.raised == run.raised and whole.done.run.failure is not None:
                return whole._narrowed()
        instead = "It fails in another way." if played.failure else "It is clean."
        instead = played.obstacle.message if played.obstacle else instead
        raise CannotJudge(
            f"as a scenario this run does not fail as it did. {instead}{self.transcript.omitted} "
            "`trace redact` makes a trace fit to share as it is."
        )

    def _with_either_connector(self, scenario: Scenario) -> Iterator[Scenario]:
        """A transcript scripts the stand-in. A recording's failure may need its offloading connector itself."""
        yield scenario
        plan = self.done.run.plan
        if plan and plan.setup and plan.setup.connector:
            yield with_a_real_connector(scenario, plan.setup.connector)

    def _fails_as(self, played: CaseResult, run: Run) -> bool:
        found, wanted = played.signature, Signature.of(run.failure, run.findings, on_a_gpu=True)
        return found is not None and (found.reproduces(wanted) if isinstance(self._source, Trace) else found == wanted)

    def _parts(self, named: Sequence[str]) -> Iterator[Scenario]:
        """The named requests, with twice as many others each time."""
        job = self.done.job
        recording = job.input if isinstance(job.input, Recording) else Recording(self._folder.name, "engine-0")
        if (plan := self.done.run.plan or recording.plan) is None:
            return
        others, count = [it for it in self.transcript.by_recency if it not in named], int(not named)
        while count < len(others):
            part = replace(recording, plan=_only(plan, {*named, *others[:count]}), real_connector=False)
            doing = f"Trying {len(named) + count:,} of {len(named) + len(others):,} requests"
            told = self.engine.run(Job(part).collecting(transcript=True), doing, quiet=True).transcript
            if told is not None:
                yield told.scenario
            count = 2 * count or 1


def _has_a_workload(scenario: Scenario) -> bool:
    return any(isinstance(it, Load) for it in scenario.script)


def _the_crash_alone(run: Run) -> Run:
    """The run without the findings about other requests. In a long run those may be other bugs' doing."""
    if run.raised is None or run.raised.request is None:
        return run
    return replace(run, findings=tuple(it for it in run.findings if run.raised.request in (it.request, *it.others)))


def _only(plan: Plan, ids: Collection[str]) -> Plan:
    return replace(
        plan,
        inputs=[it for it in plan.inputs if it.request_id is None or it.request_id in ids],
        token_scripts={life: it for life, it in plan.token_scripts.items() if life[0] in ids},
        answers={key: it for key, it in plan.answers.items() if key.life is None or key.life[0] in ids},
        failed_blocks={},
    )
