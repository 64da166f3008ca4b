"""How fast `shrink` and `fuzz` get to the known bugs, of which they know nothing. See docs/figures.md."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from inside import print_row

import vllm_trace
from tests.support import TRACE
from tests.support.buried import FOUNDING, buried
from tests.support.known_cases import moved_to
from vllm_trace.replayer.cases.ingredients import TIMING, WORKER
from vllm_trace.replayer.cases.records import PLAY_ALL, PlayOptions
from vllm_trace.replayer.fuzz.generation import random_generator
from vllm_trace.traces.scenario import edits
from vllm_trace.traces.scenario.connectors import MOONCAKE_STORE, NIXL, NIXL_PUSH, OFFLOADING, SIMPLE_OFFLOADING
from vllm_trace.traces.scenario.reader import read_scenario


def shrink(session: vllm_trace.Session, folder: Path, options: argparse.Namespace) -> None:
    """The command is timed, with its imports."""
    print_row("Bug", "Requests", "Steps", "Actions left", "Seconds", "Under its fix", is_header=True)
    for bug in FOUNDING:
        (here := folder / bug).mkdir()
        recording, _ = buried(session, bug, here, 260)
        summary, began = vllm_trace.summarize(vllm_trace.open_trace(recording)), time.monotonic()
        subprocess.run([TRACE, "shrink", recording, "-o", here / "small.toml"], check=True, capture_output=True)
        seconds, actions = time.monotonic() - began, len(read_scenario(here / "small.toml").actions())
        verdict = session.replay(here / "small.toml", patches=[f"example:{bug}-fix"]).verdict
        print_row(bug, len(summary.requests), summary.steps, actions, f"{seconds:.0f}", verdict)


def rate(session: vllm_trace.Session, folder: Path, options: argparse.Namespace) -> None:
    """On one core that has imported vLLM, with all that a search does besides: making, steering and shrinking."""
    print_row("vLLM", "Worker", "Cases a second", "Failed", is_header=True)
    session.fuzz(folder / "warm", vllm=options.release, cases=50, jobs=1, seed=0)
    for worker in (False, True):
        done = session.fuzz(folder / str(worker), vllm=options.release, minutes=1, worker=worker, jobs=1, seed=1)
        print_row(options.release, worker, f"{done.cases / done.seconds:.0f}", f"{done.failed / done.cases:.0%}")


def connectors(session: vllm_trace.Session, folder: Path, options: argparse.Namespace) -> None:
    """The same generated cases with each connector. The stand-in loads and saves every request."""
    rng, engine, seconds = random.Random(0), session.engines.get(options.release), Counter()
    names = ["the stand-in", OFFLOADING, SIMPLE_OFFLOADING, MOONCAKE_STORE, NIXL, NIXL_PUSH]
    for _ in range(20):
        generator = random_generator(rng, {"async", "drafts", "aborts", "shared-prefixes"}, None)
        cases = [generator.script() for _ in range(10)]
        for name in names:
            config = {} if name == names[0] else {"kv_connector": name}
            own = [edits.with_settings(it, kv_transfer_config=config) for it in cases]
            own = (
                own if config else [edits.with_sends(it, lambda s: replace(s, kv_load=16, kv_save=True)) for it in own]
            )
            if engine.call(PLAY_ALL, own[:1], PlayOptions())[0].obstacle is None:  # that makes the config
                began = time.monotonic()
                engine.call(PLAY_ALL, own, PlayOptions())
                seconds[name] += time.monotonic() - began
    print_row("Connector", "Time for the cases", is_header=True)
    for name, it in seconds.items():
        print_row(name, f"{it / seconds[names[0]]:.1f}x")


def finds(session: vllm_trace.Session, folder: Path, options: argparse.Namespace) -> None:
    """A bug is found when a shrunk scenario fails as its own case does, and needs all that this needs.

    With --fixed-by it is found when that patch fixes the scenario, wherever it crashes and whatever it needs.
    """
    known = {}
    for bug in options.bugs:
        small = session.shrink(moved_to(options.release, FOUNDING.get(bug, bug), folder), folder / f"{bug}-small.toml")
        known[bug] = read_scenario(folder / f"{bug}-small.toml").title, set(small.needs) - {*TIMING, WORKER}
    session.close()

    def shows(scenario: Path, title: str, needs: set[str]) -> bool:
        text = scenario.read_text()
        if options.fixed_by:
            worker = False if "--no-worker" in text else None
            return session.replay(scenario, patches=[options.fixed_by], worker=worker).verdict == "fixed"
        said = text.partition("# It needs ")[2].partition(".\n")[0].split(", ")
        return read_scenario(scenario).title == title and needs <= set(said)

    print_row("vLLM", "Seed", *known, "Cases", "Entries", is_header=True)
    for seed in options.seeds:
        began, here = time.time(), folder / str(seed)
        with vllm_trace.Session() as fresh:
            done = fresh.fuzz(here, vllm=options.release, seed=seed, minutes=options.minutes, reuse_ids=True)
        files = sorted((it.stat().st_mtime - began, it) for it in here.rglob("*.toml"))
        times = (next((f"{at:.0f}" for at, it in files if shows(it, *wanted)), "missed") for wanted in known.values())
        print_row(options.release, seed, *times, f"{done.cases:,}", len(done.failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["shrink", "rate", "connectors", "finds"])
    parser.add_argument("release", nargs="?", default="0.17.1")
    parser.add_argument("--bugs", nargs="+", default=[*FOUNDING, "49377", "44560"], help="for finds")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for finds")
    parser.add_argument("--minutes", type=float, default=3, help="for finds")
    parser.add_argument("--fixed-by", type=Path, help="for finds of one bug: a patch that fixes it and no other")
    parser.add_argument("--folder", type=Path, help="leave the results here")
    options = parser.parse_args()
    with vllm_trace.Session() as session, tempfile.TemporaryDirectory() as folder:
        (options.folder or Path(folder)).mkdir(exist_ok=True)
        globals()[options.what](session, options.folder or Path(folder), options)


if __name__ == "__main__":
    main()
