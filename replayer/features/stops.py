"""Stop tokens, `ignore_eos`, `min_tokens` and repetition. `checks/ends.py` has the rule that they are held to."""

import random

from vllm_trace.replayer.features.base import Feature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s

_FILLER, _STOP = 900, 990


class Stops(Feature):
    name, share = "stops", 0.2

    def generate_keys(self, rng: random.Random, send: s.Send, engine: s.Scenario) -> ev.Fields:
        """The model says a token that may end the request, at any place up to its last. Drafts run across it."""
        if send.pooling or send.sampling or rng.random() < 0.3:
            return {}
        if rng.random() < 0.15:
            pattern = {"max_pattern_size": 2, "min_pattern_size": rng.randrange(3), "min_count": rng.randint(2, 3)}
            says = tuple(rng.choices([_FILLER, _FILLER + 1], k=10))
            room = engine.setting("max_model_len") - len(send.prompt)
            asked = {"repetition_detection": pattern, "min_tokens": min(rng.choice([0, 0, 2, 4, 6]), room)}
            return {"sampling": asked, "says": says, "max_tokens": len(says)}
        before = rng.choice([rng.randrange(send.max_tokens), send.max_tokens - 1])
        sampling: ev.Fields = {"stop_token_ids": [_STOP]} if rng.random() < 0.6 else {}
        if rng.random() < 0.3:
            sampling["ignore_eos"] = True
        if before and rng.random() < 0.3:
            sampling["min_tokens"] = rng.choice([before, rng.randint(1, before)])
        says = (*range(_FILLER, _FILLER + before), rng.choice([_STOP, s.EOS_TOKEN_ID]))
        return {"sampling": sampling or None, "says": says}
