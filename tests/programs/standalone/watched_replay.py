"""For `--code`: print what the replayed model receives, at each step, as watched_worker.py writes it."""

import json

from vllm_trace.engine.worker.model import Model

take_input = Model.take_input


def take_and_print(model, req_ids):
    given = take_input(model, req_ids)
    print(json.dumps([given.ids, given.positions, given.slots[0]]))
    return given


Model.take_input = take_and_print
