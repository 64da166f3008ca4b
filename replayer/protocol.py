"""What the tool asks of an engine's process, and what it gets back."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm_trace.engine.interface import NoWorker, Setup
from vllm_trace.replayer.observers.behaviour import Behaviour
from vllm_trace.replayer.observers.checksums import Snapshot
from vllm_trace.replayer.observers.plan import Plan
from vllm_trace.replayer.observers.race import InputKey, RacePoint
from vllm_trace.replayer.observers.transcript import Transcript
from vllm_trace.replayer.results import Change, Divergence, Failure, Finding, HistoryLine, Signature
from vllm_trace.traces.format.layout import Origin
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import LifeKey
from vllm_trace.traces.scenario.schema import Scenario

CHECKPOINT_EVERY = 2000
"""Steps, in a run that is saved."""


@dataclass(frozen=True)
class Recording:
    path: str
    stream: str
    origin: Origin = Origin(1, 0, False)  # noqa: RUF009
    until: int | None = None
    """The last segment, if not the recording's."""
    plan: Plan | None = None
    """With a plan the replay is guided, without one exact."""
    setup: Setup | None = None
    """For code that can't take the recorded config as it is."""


@dataclass(frozen=True)
class Job:
    input: Recording | Scenario
    code: tuple[str, ...] = ()
    worker: bool = False
    triton: str | None = None
    """Where Triton lies, if a kernel has to be interpreted."""
    output: str | None = None
    checkpoint_every: int = CHECKPOINT_EVERY
    quick: bool = False
    """A scenario's engine may share its config with others. Its run can't be saved."""
    make_plan: bool = False
    transcribe: bool = False
    started: frozenset[InputKey] = frozenset()
    baseline_fields: frozenset[str] | None = None
    checksums: bool = False
    focus: int | None = None
    """The step to take a snapshot of."""
    audit_steps: range = range(0)
    story_of: tuple[str, ...] = ()
    story_until: Failure | None = None
    journal: str | None = None
    """The file in which to write down every state."""
    follows: bool = False
    """With a journal: a recording that still goes on is waited for."""
    debug_at: int | None = None
    """The step at which to stop in the debugger."""

    @property
    def is_exact(self) -> bool:
        return isinstance(self.input, Recording) and self.input.plan is None

    @property
    def leaves_only_its_run(self) -> bool:
        return self.output is None and self.journal is None and self.debug_at is None

    def with_no_other_effects(self) -> "Job":
        return replace(self, output=None, journal=None, debug_at=None)


@dataclass(frozen=True)
class RemoteCall:
    """Any other work for an engine's process: a function of this package, by name since the tool can't import it."""

    function: str
    arguments: tuple[Any, ...]
    code: tuple[str, ...] = ()


@dataclass(frozen=True)
class Done:
    value: Any


@dataclass(frozen=True)
class Steps:
    """Progress."""

    done: int


@dataclass
class Run:
    first_step: int = 1
    last_step: int = 0
    runner: str | None = None
    """The model runner that was replayed."""
    no_worker: NoWorker | None = None
    """Why it could not be, though it was asked for. The run then ended early."""
    worker_left_out: NoWorker | None = None
    """Why an earlier try with the worker was given up, and this run has only the core."""
    raised: Raised | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    recorded: Raised | None = None
    recorded_a_worker: bool = False
    explains_recorded: bool = False
    """The recorded exception is the device's answer to an invalid token id, and the replay has found that id."""
    divergence: Divergence | None = None
    obstacle: str | None = None
    """Why the run could not go on. Nothing can be concluded from it."""
    is_refused: bool = False
    """The obstacle is a feature that this vLLM, or the replayed worker, doesn't offer. It is no fault of ours."""
    gap: str | None = None
    """Says so if it ended at one. What failed before that has failed all the same."""
    inherited: frozenset[str] = frozenset()
    """Of the requests that the failure names, those that are older than the checkpoint."""
    strangers: frozenset[str] = frozenset()
    """Of these, those that had ended by then."""
    truncated: str | None = None
    modified_files: tuple[str, ...] = ()
    """Where the recorded vLLM's source differs from this engine's."""
    caveats: tuple[str, ...] = ()
    invented: int = 0
    last_clean_audit: int = 0
    race_points: dict[InputKey, RacePoint] = field(default_factory=dict)
    behaviour: Behaviour = field(default_factory=Behaviour)
    improper_ends: dict[LifeKey, str] = field(default_factory=dict)
    output_fields: frozenset[str] = frozenset()
    plan: Plan | None = None
    setup: Setup | str | None = None
    """Comes with the plan. A string says why there is none."""
    transcript: Transcript | str | None = None
    """A string says why there is none."""
    checksums: list[int] = field(default_factory=list)
    snapshot: Snapshot = field(default_factory=Snapshot)
    history: tuple[HistoryLine, ...] = ()
    changes: tuple[Change, ...] = ()
    worker_view: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.last_step + 1 - self.first_step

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
