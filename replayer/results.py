"""What a replay found. `Result.to_json` is the object that `trace replay --json` prints."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from vllm_trace.traces.raised import Raised

Outcome = Literal["clean", "failed", "unknown"]
Verdict = Literal["reproduced", "different-failure", "fixed", "inconclusive"]

INVALID_ID = re.compile("device-side assert|index out of range in self")
"""What torch says of an id that the embedding lacks, on a GPU and on a CPU."""
EXIT_CODES: dict[Outcome, int] = {"clean": 0, "failed": 1, "unknown": 125}


@dataclass(frozen=True)
class Finding:
    """A broken check, or a warning."""

    kind: str
    rule: str
    step: int
    request: str | None
    message: str
    others: tuple[str, ...] = ()
    """Other requests that had a part in it."""
    form: str = ""
    """Which way the rule was broken, if there are several: a count that is too high is not one that is negative."""


Failure = Raised | Finding


@dataclass(frozen=True)
class Signature:
    """Two failures are the same when these agree. Steps, ids, lines and messages don't count."""

    exception: tuple[str, str | None] | None
    rule: str | None
    form: str = ""

    @classmethod
    def of(cls, raised: Raised | None, findings: tuple[Finding, ...] = ()) -> "Signature":
        exception = (raised.type, raised.function) if raised else None
        return cls(exception, findings[0].rule, findings[0].form) if findings else cls(exception, None)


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
class Result:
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

    @property
    def exit_code(self) -> int:
        return 2 if self.truncated and self.outcome == "unknown" else EXIT_CODES[self.outcome]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
