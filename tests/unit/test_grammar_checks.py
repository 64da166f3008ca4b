"""The rules on grammars, for a request whose reasoning ends inside a run of drafts."""

import pytest

from tests.unit.steps import LIMITS, Row, Steps, only
from vllm_trace.replayer.features.grammar_checks import GIVEN, MASKED, NOT_REASONING
from vllm_trace.traces import events as ev

END = 50


class Counting:
    """A reference grammar: any tokens up to END, and then 60, 61 and so on."""

    is_over = False

    def __init__(self):
        self.is_reasoning, self.content = True, []

    def allowed(self):
        return range(LIMITS.vocab_size) if self.is_reasoning else [60 + len(self.content)]

    def advance(self, token):
        self.content += [token] * (not self.is_reasoning)
        self.is_reasoning &= token != END
        return True


@pytest.mark.parametrize(
    ("masks", "given", "found"),
    [
        ([None, [60], [61]], [60, 61], []),
        ([None, None, [61]], [60, 61], only(MASKED, "a", "no mask")),
        ([None, [60], [60]], [60, 61], only(MASKED, "a", "another mask")),
        ([[END], [60], [61]], [60, 61], only(NOT_REASONING, "a", "a wrong mask")),
        ([None, [60], [61]], [END, 60, 61], only(NOT_REASONING, "a", "it is given")),
        ([None, [60], [61]], [61], only(GIVEN, "a")),
    ],
)
def test_masks_and_accepted_tokens(masks, given, found):
    run = Steps(num_speculative_tokens=2, readings={"grammars": {"a": Counting()}})
    run.submit("a", max_tokens=8)
    steps = [
        (Row("a", 0, 3, (1, 2), new=True), [7], [None], []),
        (Row("a", 3, 3, drafts=(END, 60)), [END, 60, 61], masks, given),
    ]
    for row, tokens, its_masks, accepted in steps:
        batch = run.schedule(row)
        run.state.batches.in_flight[batch].allowed = lambda request_id, index, masks=its_masks: masks[index]
        run.land(batch, a=tokens)
        run.answer(ev.GRAMMAR_ACCEPT, "a", accepted, value=True)
        run.deliver("a", tokens)
        run.monitor.at_rest()
    assert run.broken() == found
