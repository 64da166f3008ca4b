"""What a replay found. `Result.to_json` is the object that `trace replay --json` prints."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import msgspec

from vllm_trace.replayer.failure import Failure, Finding, Signature
from vllm_trace.traces.raised import Raised

Outcome = Literal["clean", "failed", "unknown"]
Verdict = Literal["reproduced", "different-failure", "fixed", "avoided", "inconclusive"]

EXIT_CODES: dict[Outcome, int] = {"clean": 0, "failed": 1, "unknown": 125}


@dataclass(frozen=True)
class JsonReport:
    def to_json(self) -> dict[str, Any]:
        """The object that the command prints with --json."""
        return asdict(self)


@dataclass(frozen=True)
class Change:
    """One field with two values: before and after, or in one run and in another."""

    request: str | None
    field: str
    before: Any
    after: Any


@dataclass(frozen=True)
class Divergence:
    """The first output that didn't match the recording. The recorded value is `change.before`."""

    step: int
    change: Change

    def __str__(self) -> str:
        whose = f" of {self.change.request!r}" if self.change.request else ""
        values = f"is {str(self.change.after)[:200]}, recorded {str(self.change.before)[:200]}"
        return f"diverges at step {self.step}: {self.change.field}{whose} {values}"


@dataclass
class Fidelity:
    """How a run compares with the recording that it replays. For a scenario, everything keeps its default."""

    divergence: Divergence | None = None
    invented: int = 0
    """How many tokens and answers a guided run had to make up."""
    crash: Raised | None = None
    """The recorded exception."""
    crash_is_explained: bool = False
    """That exception is the device's answer to an invalid token id, and the replay has found the id."""
    outside: str | None = None
    """The run has stopped at a recorded exception that no replayed code raises. This says where that came from."""
    gap: str | None = None
    """The run has stopped at a gap in the recording. What failed before that has failed all the same."""
    truncated: str | None = None
    had_worker: bool = False
    modified_files: tuple[str, ...] = ()
    """Where the recorded vLLM's source differs from this engine's."""
    inherited: frozenset[str] = frozenset()
    """The requests that the failure names and that are older than the checkpoint where the run began."""
    already_over: frozenset[str] = frozenset()
    """Those of them that had ended by that checkpoint."""


@dataclass(frozen=True)
class HistoryLine:
    """One line of what led to a failure."""

    step: int
    source: str
    text: str
    bad: bool = False


@dataclass(frozen=True)
class Bisection:
    first_bad_step: int | None = None
    first_difference: int | None = None
    """The first step at which the patched and the unpatched run part."""
    request: str | None = None
    history: tuple[HistoryLine, ...] = ()
    changes: tuple[Change, ...] = ()
    """What the first bad step did to the request."""
    worker_view: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of each request that the failure names: when the worker raised, else after the first bad step."""
    differences: tuple[Change, ...] = ()
    """Unpatched (`before`) against patched (`after`), at `first_difference`."""


@dataclass(frozen=True)
class Result(JsonReport):
    vllm: str | None
    outcome: Outcome
    verdict: Verdict | None
    reason: str
    steps: int = 0
    worker: bool = False
    exact: bool | None = None
    diverged_at: int | None = None
    failure: Failure | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    bisect: Bisection | None = None
    divergence: Divergence | None = None
    invented_answers: int = 0
    """Tokens and verdicts that a guided replay had to make up, because the recording holds none."""
    baseline: "Result | None" = None
    """The run that the verdict compares this one with, if that is another run."""
    truncated: str | None = None
    """Says so if the trace is cut short."""
    first_step: int = 1
    """Later than 1 if the run began at a checkpoint."""
    clients: int = 0
    """How many of a recording's clients were replayed through the frontend's output processor."""

    @property
    def signature(self) -> Signature:
        return Signature.of(self.failure, self.findings)

    @property
    def exit_code(self) -> int:
        return 2 if self.truncated and self.outcome == "unknown" else EXIT_CODES[self.outcome]

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Result":
        failure, baseline = data["failure"], data["baseline"]
        fields = vars(msgspec.convert(data, _UntypedResult))
        fields["failure"] = failure and msgspec.convert(failure, Raised if failure["kind"] == "exception" else Finding)
        fields["baseline"] = baseline and Result.from_json(baseline)
        return Result(**fields)


@dataclass(frozen=True)
class _UntypedResult(Result):
    """msgspec can't tell two dataclasses in a union apart."""

    failure: Any = None
    baseline: Any = None
