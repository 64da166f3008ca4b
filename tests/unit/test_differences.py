"""What `trace check` calls new or cured, and which groups `trace fuzz` calls one bug."""

import pytest

from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.replayer.failure import Finding, Signature
from vllm_trace.replayer.fuzz.bugs import bugs_among
from vllm_trace.replayer.fuzz.groups import FailingCase, Group
from vllm_trace.traces.errors import Obstacle
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.schema import Scenario

RAISED = {"type": "KeyError", "message": "", "request": None, "file": "vllm/a.py", "line": 1, "traceback": ""}


def played(*rules, raises_in=None, step=5):
    findings = tuple(Finding("content", rule, 1, "a", "") for rule in rules)
    raised = raises_in and Raised(step=step, **RAISED, function=raises_in)
    failure = raised or next(iter(findings), None)
    return CaseResult(Scenario("", ()), failure and Signature.of(failure, findings), failure, findings)


@pytest.mark.parametrize(
    ("changed", "base", "new", "cured"),
    [
        (played("old"), played("old"), None, None),
        (played("new"), played(), played("new"), None),
        (played(), played("old"), None, played("old")),
        (played("old", "new"), played("old"), played("new"), None),
        (played("old", raises_in="f"), played("old"), played(raises_in="f"), None),
        (played("old"), played("old", raises_in="f"), None, None),
        (played(raises_in="renamed"), played(raises_in="f"), None, None),
        (played(raises_in="g", step=2), played(raises_in="f"), played(raises_in="g"), None),
        (played("new"), CaseResult(Scenario("", ()), obstacle=Obstacle("No.")), None, None),
        (CaseResult(Scenario("", ()), obstacle=Obstacle("No.")), played("old"), None, None),
    ],
)
def test_only_the_difference_counts(changed, base, new, cured):
    compared = Compared(changed, base, PlayOptions())
    assert (compared.new.signature, compared.cured.signature) == (new and new.signature, cured and cured.signature)


ASYNC, STREAMING, DRAFTS = "async scheduling", "streaming input", "drafts"


@pytest.mark.parametrize(
    ("forms", "bugs"),
    [
        ([(played("x"), ["an abort"]), (played("x", raises_in="f"), ["a pause", "a chunked prompt"])], [[0, 1]]),
        ([(played("x"), [ASYNC, DRAFTS]), (played("x"), ["pipeline parallelism"])], [[1, 0]]),
        ([(played(raises_in="f"), [STREAMING]), (played("x", raises_in="f"), [STREAMING])], [[0, 1]]),
        ([(played("x"), [STREAMING]), (played("y"), [STREAMING, DRAFTS], played("x"))], [[0, 1]]),
        ([(played("x"), [STREAMING]), (played("y"), [STREAMING, DRAFTS])], [[0], [1]]),
        ([(played("x"), [STREAMING]), (played("x"), [DRAFTS])], [[0], [1]]),
        ([(played("x"), [STREAMING]), (played("x"), [DRAFTS]), (played("x"), [STREAMING, DRAFTS])], [[0, 2], [1]]),
    ],
)
def test_groups_are_one_bug_if_they_share_a_fault_and_what_they_need(forms, bugs):
    groups = []
    for number, (result, needs, *with_less) in enumerate(forms):
        minimal = ShrunkCase(result, tuple(needs), (), False, 1, frozenset(it.signature for it in with_less))
        groups.append(Group(number, minimal, FailingCase(result, PlayOptions(), number, 0.0)))
    assert [[it.number for it in bug] for bug in bugs_among(groups)] == bugs
