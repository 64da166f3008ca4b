"""Record a bundled bug amid other requests, all with random tokens, for the tests and a benchmark to shrink."""

import random
from dataclasses import replace

from tests.support import case
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import num_drafts, with_ids, with_sends
from vllm_trace.traces.scenario.reader import read_scenario
from vllm_trace.traces.scenario.writer import scenario_text

FOUNDING = {
    "42492": "42492-reused-id-assert",
    "42490": "42490-placeholder-reaches-model",
    "42760": "42760-missing-previous-row",
    "43226": "43226-late-kv-transfer",
}
STEPS_APART, STEPS_LONG = 20, 30


def buried(session, bug, folder, others):
    """Two of the others are running when the bug strikes, and a tenth are still to come."""
    dice, scenario = random.Random(bug), read_scenario(case(FOUNDING[bug]))

    def tokens(count):
        return tuple(dice.randrange(3, 32000) for _ in range(count))

    def traffic(numbers):
        for number in numbers:
            most = STEPS_LONG * (1 + num_drafts(scenario))
            yield s.Step(STEPS_APART)
            yield s.Send("", "submit", f"other-{number}", tokens(dice.randint(1, 10)), most)

    own = with_sends(with_ids(scenario, "secret-{}".format), lambda it: replace(it, prompt=tokens(len(it.prompt))))
    script = (*traffic(range(others)), s.Step(7), *own.script, *traffic(range(others, others * 11 // 10)))
    (folder / "buried.toml").write_text(scenario_text(replace(scenario, script=script)))
    return folder / "buried", session.replay(folder / "buried.toml", output=folder / "buried")
