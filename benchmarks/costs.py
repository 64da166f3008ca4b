"""What recording and replaying cost, as ratios to vLLM's bare scheduler on the same steps. See docs/figures.md."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from vllm_trace.engine.kit import kit
from vllm_trace.engine.process import replay_environment
from vllm_trace.engine.provision.releases import parse_release, provision

COLUMNS = {
    "running": "Running requests",
    "steps": "Steps",
    "scheduler_us": "Bare scheduler, µs a step",
    "record": "Recording adds",
    "replay": "Replay",
    "memory": "Replay's peak memory",
    "bytes": "Bytes a generated token",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--running", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workload", type=Path, help="take the requests from a workload file")
    parser.add_argument("--profile", type=Path, help="save a cProfile of the replay here")
    options = parser.parse_args()
    installed = provision(parse_release(options.release), print)
    print("| " + " | ".join(COLUMNS.values()) + " |\n" + "|---" * len(COLUMNS) + "|")
    with kit() as folder:
        environment = replay_environment(folder, installed.source, installed)

        def measure(*arguments: object) -> dict[str, float]:
            command = [installed.python, Path(__file__).with_name("measure.py"), *arguments]
            done = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, check=True)
            return dict(json.loads(done.stdout.splitlines()[-1]))

        for running in options.running:
            for steps in options.steps:
                with tempfile.TemporaryDirectory() as scratch:
                    live = measure("record", scratch, options.repeats, running, steps, options.workload or "")
                    replayed = measure("replay", scratch, options.repeats, options.profile or "")
                row = [
                    running,
                    f"{live['steps']:,}",
                    f"{live['scheduler'] / live['steps'] * 1e6:,.0f}",
                    f"{(live['tapped'] - live['untapped']) / live['scheduler']:.0%}",
                    f"{replayed['seconds'] / live['scheduler']:.1f}x",
                    f"{replayed['peak'] / live['peak']:.2f}x",
                    f"{live['bytes'] / live['tokens']:.1f}",
                ]
                print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
