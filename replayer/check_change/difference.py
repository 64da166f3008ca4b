"""Tell which faults of a run the same scenario does not have on other code. These are pure functions."""

from dataclasses import dataclass, replace

from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.failure import Signature
from vllm_trace.traces.raised import Raised


@dataclass(frozen=True)
class Compared:
    """One scenario on both sides."""

    changed: CaseResult
    base: CaseResult | None
    """None if there was no reason to run it there."""
    rules: PlayOptions

    @property
    def new(self) -> CaseResult:
        """The run on the changed code, with only the faults that the base lacks."""
        return only_in(self.changed, self.base or self.changed)

    @property
    def gone(self) -> CaseResult:
        """The run on the base, with only the faults that the changed code lacks."""
        return only_in(self.base or self.changed, self.changed)

    @property
    def cured(self) -> CaseResult:
        """Like `gone`, but it has a signature only if the changed code is clean."""
        return self.gone if self.changed.failure is None else only_in(self.changed, self.changed)


def only_in(one: CaseResult, other: CaseResult) -> CaseResult:
    """Each broken rule and the exception are compared by themselves, so that an old fault hides no new one after it.

    Against a run that could not be judged, nothing counts.
    """
    known = {(it.rule, it.form) for it in other.findings}
    findings = tuple(it for it in one.findings if (it.rule, it.form) not in known and not other.obstacle)
    raised = one.failure if isinstance(one.failure, Raised) and not other.obstacle else None
    if raised and isinstance(other.failure, Raised) and _is_the_same(raised, other.failure):
        raised = None
    failure = raised or next(iter(findings), None)
    signature = Signature.of(failure, findings, on_a_gpu=True) if failure else None
    return replace(one, signature=signature, failure=failure, findings=findings)


def _is_the_same(one: Raised, other: Raised) -> bool:
    """A change may rename the function that raises, or move its code to another."""
    return one.type == other.type and (one.function == other.function or one.step == other.step)
