"""What the tool asks of an engine's process, and what it gets back."""

from dataclasses import dataclass, field

from vllm_trace.replayer.parting import Snapshot
from vllm_trace.replayer.plan import Plan
from vllm_trace.replayer.race import Meeting, Occasion
from vllm_trace.replayer.results import Change, Divergence, Failure, Finding, Happening, Signature
from vllm_trace.traces.lives import LifeKey
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario import Scenario


@dataclass(frozen=True)
class Recording:
    path: str
    stream: str
    plan: Plan | None = None
    """With a plan the replay is guided, without one exact."""


@dataclass(frozen=True)
class Job:
    input: Recording | Scenario
    code: tuple[str, ...] = ()
    output: str | None = None
    make_plan: bool = False
    started: frozenset[Occasion] = frozenset()
    baseline_fields: frozenset[str] | None = None
    checksums: bool = False
    focus: int | None = None
    """The step to take a snapshot of."""
    audit_steps: range = range(0)
    story_of: tuple[str, ...] = ()
    story_until: Failure | None = None


@dataclass(frozen=True)
class Steps:
    """Progress."""

    done: int


@dataclass
class Run:
    steps: int = 0
    raised: Raised | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    recorded: Raised | None = None
    divergence: Divergence | None = None
    obstacle: str | None = None
    """Why the run could not go on. Nothing can be concluded from it."""
    truncated: str | None = None
    modified_files: tuple[str, ...] = ()
    """Where the recorded vLLM's source differs from this engine's."""
    caveats: tuple[str, ...] = ()
    invented: int = 0
    last_clean_audit: int = 0
    meetings: dict[Occasion, Meeting] = field(default_factory=dict)
    unreported: frozenset[tuple[str, str]] = frozenset()
    improper_ends: dict[LifeKey, str] = field(default_factory=dict)
    output_fields: frozenset[str] = frozenset()
    plan: Plan | None = None
    checksums: list[int] = field(default_factory=list)
    snapshot: Snapshot = field(default_factory=Snapshot)
    history: tuple[Happening, ...] = ()
    changes: tuple[Change, ...] = ()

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
