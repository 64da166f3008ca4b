"""Kill a recorded engine, its packer or both at random moments. The trace must open and replay to its last step."""

import argparse
import collections
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

import vllm_trace
from tests.support.steady_server import UNFOLLOWED, size_of, steady_server

KEEP, START_SECONDS = 400_000, 0.2
VICTIMS = ("the engine", "its process group", "the packer", "everything")


def kill_once(server, session, trace, victim, dice):
    """The budget is so small that a kill may fall into packing, a checkpoint or the dropping of a window."""
    with server.recording(trace, env={**UNFOLLOWED, "VLLMTRACE_KEEP": str(KEEP)}, pause=0.0004) as run:
        run.go_on(1)
        packer = run.packer()
        time.sleep(waited := dice.uniform(0, 1.2))
        if victim in ("the packer", "everything"):
            os.kill(packer, signal.SIGKILL)
        if victim == "the packer":
            time.sleep(dice.uniform(0, 0.2))
            run.go_on(1)
        else:
            (os.kill if victim == "the engine" else os.killpg)(run.pid, signal.SIGKILL)
    summary = run.summary()
    result = session.replay(trace, from_step=summary.last_step)
    assert size_of(trace) <= KEEP
    assert (summary.truncated, result.exact, result.failure) == (None, True, None), (summary.truncated, result.reason)
    assert result.outcome == "clean" or summary.gap, result.reason
    assert victim == "everything" or summary.gap or summary.last_step >= run.steps, (summary.last_step, run.steps)
    return summary, run.steps, waited


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--kills", type=int, default=200)
    options, seen, lost = parser.parse_args(), collections.Counter(), collections.defaultdict(list)
    with steady_server(options.release) as server, vllm_trace.Session() as session:
        for seed in range(options.kills):
            with tempfile.TemporaryDirectory() as folder:
                victim, dice = VICTIMS[seed % len(VICTIMS)], random.Random(seed)
                try:
                    summary, steps, waited = kill_once(server, session, Path(folder, "run"), victim, dice)
                except (AssertionError, vllm_trace.InputError) as error:
                    print(f"kill {seed}, of {victim}: {error!r}\n{Path(folder, 'run.log').read_text()}", flush=True)
                    seen["failed"] += 1
                    continue
            seen.update({victim: 1, "trimmed": summary.first_step > 1, "with a gap": bool(summary.gap)})
            if victim == "everything" and not summary.gap and summary.steps:
                when = "while the packer caught up with its start" if waited < START_SECONDS else "later"
                lost[when].append(1000 * (steps - summary.last_step) * summary.seconds / summary.steps)
    print(dict(seen))
    for when, it in lost.items():
        print(f"{len(it)} kills of everything {when} lost {median(it):.0f} ms of steps, and at most {max(it):.0f}")
    return bool(seen["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
