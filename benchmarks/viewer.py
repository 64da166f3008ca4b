"""What `trace view` costs on a long trace, in a real pseudo-terminal of 200x50. See docs/figures.md."""

import argparse
import contextlib
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

sys.path.append(str(Path(__file__).parent.parent))

from inside import inside

import vllm_trace
from tests.support.terminal import Terminal
from vllm_trace.replayer.journal.filling import filled
from vllm_trace.replayer.journal.subject import Subject

SIZE, RELEASE, QUIET_SECONDS = (200, 50), "0.17.1", 0.1
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self): yield Static("painted")
Empty().run()
"""
COLUMNS = (
    *("Steps", "Requests", "Empty app", "First paint, nothing cached", "First paint, cached"),
    *("A step, p95", "A jump, p95", "Peak memory", "Filling the journal"),
)


def record(trace: Path, steps: int) -> None:
    with inside(RELEASE, "recorded.py") as call:
        call("steady", trace, steps)


def view(trace: Path, env: dict[str, str] | None = None) -> Terminal:
    return Terminal([Path(sys.executable).with_name("trace"), "view", trace, *["--no-replay"] * bool(env)], SIZE, env)


def first_paints(trace: Path, repeats: int) -> tuple[float, float, float]:
    """Until the last step's SchedulerOutput is on the screen. The three take turns."""
    rounds = []
    for _ in range(repeats):
        with Terminal([sys.executable, "-c", EMPTY_APP], SIZE) as terminal:
            empty = terminal.wait_for("painted")
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
            view(trace, {"VLLMTRACE_CACHE": cache}) as terminal,
        ):
            cold = terminal.wait_for("SchedulerOutput")
            terminal.type("q")
            terminal.exit_code()
        with view(trace) as terminal:
            rounds.append((empty, cold / empty, terminal.wait_for("What changed") / empty))
    empty, cold, cached = map(median, zip(*rounds, strict=True))
    return empty, cold, cached


def moves(trace: Path, steps: int, repeats: int) -> tuple[float, float, int]:
    """From the key to the last byte of the new screen."""
    dice, stepped, jumped = random.Random(0), [], []
    with view(trace) as terminal:
        terminal.wait_for("What changed")
        for number in range(repeats):
            if number == repeats // 2:
                terminal.type("0")  # the whole trace
            step = dice.randint(1, steps - 2)
            terminal.wait_until_quiet(QUIET_SECONDS)
            terminal.type(f":{step}")
            terminal.wait_until_quiet(QUIET_SECONDS)
            for keys, at, times in (("\r", step, jumped), ("l", step + 1, stepped), ("l", step + 2, stepped)):
                terminal.type(keys)
                terminal.wait_for(f"step {at:,} of")
                times.append(terminal.wait_until_quiet(QUIET_SECONDS))
        (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{terminal.process.pid}/status").read_text())
    return quantiles(stepped, n=20)[-1], quantiles(jumped, n=20)[-1], int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folder", type=Path, help="keep the traces here, for another run")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    with contextlib.nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        for steps in options.steps:
            if not (trace := Path(folder, str(steps))).exists():
                record(trace, steps)
            began = time.monotonic()
            with vllm_trace.Session() as session, filled(Subject(str(trace)), session.fill) as journal:
                assert journal.result is not None and journal.result.outcome == "clean", journal.result
                requests, filling = journal.recorded["lives"], time.monotonic() - began
            empty, cold, cached = first_paints(trace, 9)
            step, jump, peak = moves(trace, steps, 60)
            row = [f"{steps:,}", f"{requests:,}", f"{empty * 1e3:.0f} ms", f"{cold:.2f}x", f"{cached:.2f}x"]
            row += [f"{step * 1e3:.0f} ms", f"{jump * 1e3:.0f} ms", f"{peak / 1e3:.0f} MB", f"{filling:.0f} s"]
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
