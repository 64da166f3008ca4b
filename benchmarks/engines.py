"""What engines cost: a small replay against importing vLLM, a bisection over all releases, and the disk.

It fetches every release. See docs/figures.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from inside import print_row

from vllm_trace.engine.process import warm
from vllm_trace.engine.process.launch import replay_environment
from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.engine.provision.releases import TESTED, provision

CASES = Path(__file__).parent.parent / "tests/cases"
ALL = f"{TESTED[0]}..{TESTED[-1]}"
SMALL = """vllm = "{}"
script = [{{do="submit", id="a", prompt="100-107"}}, {{do="step"}}, {{do="abort", id="a"}}]
"""


def timed(command: list[object], env: dict[str, str] | None = None, exits: int = 0) -> tuple[float, str]:
    began = time.monotonic()
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode != exits:
        raise SystemExit(done.stdout + done.stderr[-2000:])
    return time.monotonic() - began, done.stdout


def trace(*arguments: object, env: dict[str, str] | None = None, exits: int = 0) -> tuple[float, str]:
    return timed([Path(sys.executable).with_name("trace"), *arguments], env, exits)


def against_the_import(release: str, folder: Path, repeats: int) -> None:
    """The two take turns. A first round, which compiles the bytecode, is left out."""
    installed, source = provision(release, print), folder / "small.toml"
    source.write_text(SMALL.format(release))
    cold = {**os.environ, warm.SECONDS: "0"}
    with package_copy() as own:
        environment = replay_environment(own, installed.source, installed)
        importing: list[object] = [installed.python, "-c", "import os, vllm.v1.engine.core; os._exit(0)"]
        rounds = [
            (
                timed(importing, environment)[0],
                *(
                    trace("replay", source, it, env=env)[0]
                    for env in (cold, None)
                    for it in ("--no-worker", "--worker")
                ),
            )
            for _ in range(repeats + 1)
        ][1:]
    ratios = (f"{median(it[column] / it[0] for it in rounds):.2f}x" for column in range(1, 5))
    print_row(release, f"{median(it[0] for it in rounds):.1f} s", *ratios)


def warm_start(repeats: int) -> None:
    seconds = median([trace("replay", "example:42492", exits=1)[0] for _ in range(repeats + 1)][1:])
    print(f"A warm `trace replay example:42492`: {seconds:.1f} s")


def bisections(folder: Path) -> None:
    """The first starts with an empty cache, and so fetches all that it needs."""
    environment = {**os.environ, "VLLMTRACE_CACHE": str(folder / "cache"), "UV_CACHE_DIR": str(folder / "downloads")}
    for state in ("cold", "cached"):
        seconds, report = trace("replay", *CASES.glob("49377-*"), "--vllm", ALL, "--bisect", "--json", env=environment)
        print(f"A {state} bisection over {len(TESTED)}: {len(json.loads(report)['runs'])} runs, {seconds:.0f} s")


def disk() -> None:
    trace("engines", "fetch", ALL)
    listed = json.loads(trace("engines", "--json")[1])
    print(f"All releases: {sum(it['bytes'] for it in listed['engines']) / 1e9:.2f} GB")
    for part in listed["shared"]:
        print(f"{part['name']}: {part['bytes'] / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--starts-only", action="store_true", help="leave out what fetches every release")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as name:
        print_row("vLLM", "The import", "A replay", "With the worker", "Warm", "Warm, with the worker", is_header=True)
        for release in (TESTED[1], TESTED[-1]):
            against_the_import(release, Path(name), options.repeats)
        warm_start(options.repeats)
        if not options.starts_only:
            bisections(Path(name))
            disk()


if __name__ == "__main__":
    main()
