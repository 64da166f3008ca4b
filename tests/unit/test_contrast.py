"""What `trace check` says of cases that are clean on both sides."""

from vllm_trace.replayer.cases.records import CaseResult, PlayOptions
from vllm_trace.replayer.check_change.contrast import Contrast
from vllm_trace.replayer.check_change.difference import Compared
from vllm_trace.traces.scenario.schema import Scenario

HITS = frozenset(["reuses cached KV"])


def contrast_of(*pairs):
    contrast = Contrast()
    for sides in pairs:
        contrast.note(Compared(*(CaseResult(Scenario("a", ()), **it) for it in sides), PlayOptions()))
    return contrast


def test_more_and_less_work_are_counted_apart():
    slower, same = ({"tokens_scheduled": 9, "steps": 2}, {"tokens_scheduled": 5, "steps": 3}), ({}, {})
    (note,) = contrast_of(slower, slower, same).notes()
    assert "Of 3 " in note and "more tokens in 2 and fewer in 0, and takes more steps in 0 and fewer in 2" in note


def test_a_feature_is_lost_only_if_the_base_uses_it_often_and_the_change_never():
    lost, kept = ({}, {"features": HITS}), ({"features": HITS}, {})
    assert [len(list(contrast_of(*it).lost_features())) for it in ([lost] * 5, [lost] * 4, [*[lost] * 5, kept])] == [
        1,
        0,
        0,
    ]
