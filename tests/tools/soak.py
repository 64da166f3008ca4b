"""Run random healthy scenarios. Each must be clean, replay exactly, and go the same way under the guided driver."""

import argparse
import tempfile
from pathlib import Path

import vllm_trace
from tests.support.random_scenarios import comment_patch, problem_from_checkpoints, problem_with, random_scenario


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--risky", action="store_true", help="use every feature, and allow vLLM to fail")
    parser.add_argument("--no-worker", action="store_true")
    parser.add_argument("--checks-only", action="store_true", help="run each scenario once, and replay no trace")
    parser.add_argument("--checkpoints", action="store_true", help="replay from checkpoints, and redact")
    options = parser.parse_args()
    problems = 0
    with vllm_trace.Session() as session:
        for seed in range(options.first, options.first + options.seeds):
            with tempfile.TemporaryDirectory() as name:
                text = random_scenario(seed, options.release, risky=options.risky)
                patch = None if options.checks_only else comment_patch(Path(name), options.release)
                if options.checkpoints:
                    problem = problem_from_checkpoints(session, text, Path(name))
                else:
                    how = {"risky": options.risky, "worker": not options.no_worker}
                    problem = problem_with(session, text, Path(name), patch, **how)
                if problem:
                    problems += 1
                    print(f"seed {seed}: {problem}", flush=True)
    print(f"{options.seeds - problems} passed, {problems} failed")
    return bool(problems)


if __name__ == "__main__":
    raise SystemExit(main())
