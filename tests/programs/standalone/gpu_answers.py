"""For `--code`: put the questions of tests/gpu_check/waits.py to the replay's stand-in for CUDA streams."""

import json
import runpy
from pathlib import Path

import torch

from vllm_trace.engine.worker import device
from vllm_trace.engine.worker.order import clocks, lines
from vllm_trace.engine.worker.order.log import RaceLog
from vllm_trace.engine.worker.order.operations import running_as
from vllm_trace.engine.worker.order.tensors import DEVICE


def run(questions, statement, late=None):
    """Returns whether the host has waited, the races, and what `seen` holds in the end."""
    host = clocks.Host(log := RaceLog(late or {}))
    with running_as(host):
        names = questions["names_on"](DEVICE, lambda: None)
        clocks.synchronize()
        log.begin(1)
        earlier = host.stream.point
        exec(compile(statement, "<question>", "exec"), names)
        has_waited = host.is_after(earlier)
        clocks.synchronize()
        return has_waited, log.races, names.get("seen", torch.zeros(0)).tolist()


def races(questions, statement):
    """A race with the host must also change what is seen, when it is played the other way."""
    _, found, seen = run(questions, statement)
    late = {copy: changes for it in found.values() for copy, changes in it.copies.items()}
    return run(questions, statement, late)[2] != seen if late else bool(found)


def answer(source, target):
    device.install()
    lines._roles["<question>"] = lines._roles[source] = lines._VLLM
    questions = runpy.run_path(source)
    waits = {it: run(questions, it)[0] for it in questions["WAITS"]}
    Path(target).write_text(
        json.dumps({"waits": waits, "races": {it: races(questions, it) for it in questions["RACES"]}})
    )
