"""Import vLLM and build an engine once, then serve steady load in a fresh fork for each line of standard input.

A line is JSON: `trace` (or null), `env`, `steps`, `pause` in seconds a step, and `events`, by step. The answers are
the child's id and, once it has ended, its status, its steps, and a checksum of all that its clients got until then.
SIGUSR1 ends a run well.
"""

import json
import mmap
import os
import random
import signal
import sys
import time
import zlib
from pathlib import Path

from bare_core import build, drain, step, submit  # isort: skip
from stories import late_transfer_on, with_connector  # isort: skip

from vllm_trace.engine.tap import capture
from vllm_trace.recorder.plugin import record_engine

RUNNING = 8
SYSTEM_PROMPT = list(range(900, 948))


def reused_id(core):
    submit(core, "reused", range(100, 108))
    step(core)
    core.abort_requests(["reused"])
    submit(core, "reused", range(200, 208))


def our_bug(core):
    def fail_for_one_request(request, message, via, in_step):
        if via:  # the engine's own thread, which tries last
            capture.submit = original
        raise ZeroDivisionError("a bug of ours")

    original, capture.submit = capture.submit, fail_for_one_request


EVENTS = {
    "reused id": reused_id,
    "our bug": our_bug,
    "unencodable": lambda core: submit(core, "lone surrogate \ud800", range(10, 20), 2),
    "hang": lambda core: core.model_executor.while_running.append(lambda: time.sleep(3)),
    "late transfer": late_transfer_on,
}


def serve(core, order, progress):
    dice, stop, checksum, number = random.Random(0), [], 0, 0
    signal.signal(signal.SIGUSR1, lambda *args: stop.append(True))
    os.environ.update(order.get("env", {}))
    if order["trace"]:
        record_engine(core, Path(order["trace"]))
    print(json.dumps(os.getpid()), flush=True)
    for turn in range(1, order["steps"] + 1):
        while len(core.scheduler.requests) < RUNNING:
            number += 1
            prompt = SYSTEM_PROMPT + dice.choices(range(10, 900), k=dice.randint(5, 60))
            submit(core, f"customer-{number}", prompt, dice.randint(10, 60))
        if event := order.get("events", {}).get(str(turn)):
            EVENTS[event](core)
        outputs, executed = core.step_fn()
        core.post_step(executed)
        given = [(it.request_id, it.new_token_ids) for message in (outputs or {}).values() for it in message.outputs]
        checksum = zlib.crc32(ascii(given).encode(), checksum)
        progress[0] = turn << 32 | checksum
        time.sleep(order.get("pause", 0))
        if stop:
            break
    drain(core)


def main():
    settings = {"async_scheduling": True, "max_num_seqs": 16, "num_gpu_blocks_override": 300}
    cores = {False: build(**settings), True: with_connector(**settings)}
    progress = memoryview(mmap.mmap(-1, 8)).cast("Q")
    for order in map(json.loads, sys.stdin):
        progress[0], core = 0, cores["late transfer" in order.get("events", {}).values()]
        if not (child := os.fork()):
            os.setsid()
            os.dup2(os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            try:
                serve(core, order, progress)
            except AssertionError:
                sys.exit(1)
            sys.exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps([status, *divmod(progress[0], 2**32)]), flush=True)


if __name__ == "__main__":
    main()
