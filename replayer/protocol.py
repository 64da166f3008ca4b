"""A `Job` asks an engine's process for one run of one input, and a `Run` is what comes back."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm_trace.replayer.drivers.pace import Pace
from vllm_trace.replayer.drivers.plan import Plan
from vllm_trace.replayer.failure import Failure, Finding, Signature
from vllm_trace.replayer.observers.behaviour import Behaviour
from vllm_trace.replayer.observers.checksums import Snapshot
from vllm_trace.replayer.observers.history import History
from vllm_trace.replayer.observers.race import InputKey, RacePoint
from vllm_trace.replayer.observers.transcript import Transcript
from vllm_trace.replayer.results import Fidelity
from vllm_trace.traces.errors import Obstacle
from vllm_trace.traces.format.layout import Origin
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import LifeKey
from vllm_trace.traces.scenario.schema import Scenario

CHECKPOINT_EVERY = 2000
"""How many steps lie between two checkpoints of a saved run."""


@dataclass(frozen=True)
class Recording:
    """A part of a trace, and how to replay it."""

    path: str
    stream: str
    origin: Origin = Origin(1, 0, False)  # noqa: RUF009
    until: int | None = None
    """The last segment, if not the recording's."""
    plan: Plan | None = None
    """With a plan the run is guided, and without one it is exact."""
    carried: bool = False
    """The engine is built from the plan's `setup`, because it can't take the recorded config as it is."""
    real_connector: bool = False
    """The recorded KV connector runs, in place of its answers. A carried engine has its worker's side too."""
    pace: Pace | None = None
    """With a plan: inputs come at their recorded times, on a clock that goes at this pace."""
    tokenizer: str | None = None
    """The path of the model's tokenizer.json. With it, the recorded clients are replayed too."""
    ranks: tuple[str, ...] = ()
    """The streams of all data-parallel ranks, in their order, if they are to be replayed together from the start."""


@dataclass(frozen=True)
class Races:
    """Those between a worker's host and its copies."""

    forms: frozenset[str] = frozenset()
    were_judged: bool = True
    """They are not if the run fails in another way."""


@dataclass(frozen=True)
class FromBaseline:
    """What a run has to know of the run that it will be compared with."""

    output_fields: tuple[str, ...] = ()
    started_transfers: tuple[InputKey, ...] = ()
    races: Races = Races()
    is_the_same_release: bool = False


@dataclass(frozen=True)
class Collect:
    """What to collect besides the findings. Each takes an observer that ordinary runs do without."""

    plan: bool = False
    transcript: bool = False
    checksums: bool = False
    snapshot_at: int | None = None
    history: tuple[tuple[str, ...], Failure] | None = None
    """The requests to follow, and the failure at which to stop."""
    audits: tuple[int, int] = (0, 0)
    """The range of steps in which the costly checks of all blocks and queues run after each step."""


@dataclass(frozen=True)
class Effects:
    """What a run does besides returning a `Run`."""

    output: str | None = None
    """The folder in which it is saved as a trace."""
    checkpoint_every: int = CHECKPOINT_EVERY
    journal: str | None = None
    """The file in which every state is written down for the viewer."""
    follows: bool = False
    """With a journal, wait for more of a recording that still goes on."""
    debug_at: int | None = None
    """The step at which to stop in Python's debugger."""
    engine: str | None = None
    """Of several, the one that the journal and the debugger follow, if not the first."""


@dataclass(frozen=True)
class Job:
    input: Recording | Scenario
    worker: bool = False
    quick: bool = False
    """A scenario's engine may share its config with others. Its run can't be saved."""
    baseline: FromBaseline = FromBaseline()
    collect: Collect = Collect()
    effects: Effects = Effects()

    @property
    def is_exact(self) -> bool:
        return isinstance(self.input, Recording) and self.input.plan is None

    def collecting(self, **wanted: Any) -> "Job":
        return replace(self, collect=replace(self.collect, **wanted))


@dataclass
class Run:
    first_step: int = 1
    last_step: int = 0
    steps_of_the_others: int = 0
    """Where there are several engines. All other counts are the first one's."""
    runner: str | None = None
    """The model runner that was replayed."""
    raised: Raised | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    caveats: tuple[str, ...] = ()
    """Reasons why it proves nothing if it is clean."""
    obstacle: Obstacle | None = None
    worker_left_out: Obstacle | None = None
    """Why an earlier try with the worker was given up, so that this run has only the engine core."""
    races: Races = Races()
    clients: int = 0
    """How many recorded clients were replayed through the frontend."""
    last_clean_audit: int = 0
    lines: frozenset[int] = frozenset()
    """The statements that ran in the measured files, as `engine/line_probes.py` numbers them."""
    fidelity: Fidelity = field(default_factory=Fidelity)
    # What each observer has collected:
    behaviour: Behaviour = field(default_factory=Behaviour)
    race_points: dict[InputKey, RacePoint] = field(default_factory=dict)
    improper_ends: dict[LifeKey, str] = field(default_factory=dict)
    plan: Plan | None = None
    transcript: Transcript | None = None
    why_no_transcript: str = ""
    checksums: list[int] = field(default_factory=list)
    snapshot: Snapshot = field(default_factory=Snapshot)
    history: History | None = None

    @property
    def steps(self) -> int:
        return self.last_step + 1 - self.first_step + self.steps_of_the_others

    @property
    def is_faithful(self) -> bool:
        """An exact replay that went as recorded, as far as the recording goes."""
        return self.fidelity.divergence is None and self.obstacle is None

    @property
    def failure(self) -> Failure | None:
        return self.raised or (self.findings[0] if self.findings else None)

    @property
    def signature(self) -> Signature:
        return Signature.of(self.raised, self.findings)

    @property
    def first_bad(self) -> Failure | None:
        return self.findings[0] if self.findings else self.raised

    @property
    def named_requests(self) -> tuple[str, ...]:
        first = self.findings[0] if self.findings else None
        names = [first.request, *first.others] if first else []
        return tuple(name for name in dict.fromkeys([*names, self.raised.request if self.raised else None]) if name)
