"""What replaying costs, as ratios to vLLM's bare scheduler on the same steps. See docs/figures.md."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from inside import inside, print_row

COLUMNS = ("vLLM", "Running requests", "Steps", "Bare scheduler, µs a step", "Replay", "With the worker", "Peak memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--running", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workload", type=Path, help="take the requests from a workload file")
    parser.add_argument("--profile", metavar="PREFIX", help="save cProfiles of the replays")
    options = parser.parse_args()
    print_row(*COLUMNS, is_header=True)
    with inside(options.release, "measure.py") as measure, tempfile.TemporaryDirectory() as trace:
        for running in options.running:
            for steps in options.steps:
                load = (running, steps, options.workload or "")
                rounds = measure("times", trace, options.repeats, *load)
                core, worker = (median(it[name] / it["scheduler"] for it in rounds) for name in ("core", "worker"))
                memory = measure("memory", trace, "replay", *load) / measure("memory", trace, "scheduler", *load)
                if options.profile:
                    measure("profile", trace, options.profile)
                bare = median(it["scheduler"] for it in rounds) / steps * 1e6
                ratios = (f"{core:.1f}x", f"{worker:.1f}x", f"{memory:.2f}x")
                print_row(options.release, running, f"{steps:,}", f"{bare:,.0f}", *ratios)


if __name__ == "__main__":
    main()
