"""What recording and replaying cost, as ratios to vLLM's bare scheduler on the same steps. See docs/figures.md."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from vllm_trace.engine.kit import kit
from vllm_trace.engine.process import replay_environment
from vllm_trace.engine.provision.releases import parse_release, provision

COLUMNS = (
    *("vLLM", "Running requests", "Steps", "Bare scheduler, µs a step", "Recording adds"),
    *("Replay", "With the worker", "Its peak memory", "Bytes a generated token"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--running", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workload", type=Path, help="take the requests from a workload file")
    parser.add_argument("--profile", metavar="PREFIX", help="save cProfiles of the replays")
    options = parser.parse_args()
    installed = provision(parse_release(options.release), print)
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    with kit() as folder, tempfile.TemporaryDirectory() as trace:
        environment = replay_environment(folder, installed.source, installed)

        def measure(what: str, *arguments: object) -> Any:
            command = [installed.python, Path(__file__).with_name("measure.py"), what, trace, *arguments]
            done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr[-2000:])
            return json.loads(done.stdout.splitlines()[-1])

        for running in options.running:
            for steps in options.steps:
                load = (running, steps, options.workload or "")
                rounds = measure("times", options.repeats, *load)
                record, core, worker = (
                    median(it[name] / it["scheduler"] for it in rounds) for name in ("record", "core", "worker")
                )
                memory = measure("memory", "replay", *load) / measure("memory", "scheduler", *load)
                if options.profile:
                    measure("profile", options.profile)
                bare = median(it["scheduler"] for it in rounds) / steps * 1e6
                row = [installed.version, running, f"{steps:,}", f"{bare:,.0f}", f"{record:.0%}", f"{core:.1f}x"]
                row += [f"{worker:.1f}x", f"{memory:.2f}x", f"{rounds[0]['bytes']:.1f}"]
                print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
