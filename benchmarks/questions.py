"""What an operator's questions cost on a long trace, each as a whole command. See docs/figures.md."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from inside import print_row
from viewer import SIZE, record

import vllm_trace
from tests.support import TRACE, trace_json
from tests.support.terminal import Terminal

REPEATS = 5


def write_a_tokenizer(file: Path, size: int) -> None:
    """Token 7 is the word w7."""
    model = {"type": "WordLevel", "vocab": {f"w{it}": it for it in range(size)}, "unk_token": "w0"}
    file.write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))


def cost(*command: object) -> tuple[float, int]:
    """Seconds, and the peak memory in KB."""
    began = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, command
    return time.monotonic() - began, usage.ru_maxrss


def overview(trace: Path, times: int) -> tuple[float, int]:
    """Of the last of so many times, with a cache that is empty at first."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for _ in range(times):
            command = [TRACE, "view", trace, "--overview", "--no-replay"]
            with Terminal(command, SIZE, {"VLLMTRACE_CACHE": cache}) as terminal:
                seconds = terminal.wait_for("Running requests:")
                (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{terminal.process.pid}/status").read_text())
    return seconds, int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="keep the trace here, for another run")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with contextlib.nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        if not (trace := Path(folder, str(options.steps))).exists():
            record(trace, options.steps)
        opened = vllm_trace.open_trace(trace)
        write_a_tokenizer(tokenizer := Path(folder, "tokenizer.json"), opened.header["vocab_size"])
        _, found = trace_json("show", trace, "--slowest", 1, "--tokenizer", tokenizer)
        slowest = found["requests"][0]
        words = slowest["output_text"].split()[5:7]
        find = (TRACE, "show", trace, "--tokenizer", tokenizer, "--find")
        read = "import sys, pyarrow\nfor it in sys.argv[1:]: pyarrow.ipc.open_file(it).read_all()"
        commands = {
            "pyarrow reads every column": lambda: cost(sys.executable, "-c", read, *trace.glob("*/*.arrow")),
            "`--find`": lambda: cost(*find, " ".join(words)),
            "`--find`, listing 100 requests from all over the trace": lambda: cost(*find, f" {words[0]} "),
            "`--slowest 10`": lambda: cost(TRACE, "show", trace, "--slowest", 10),
            "`--stats`": lambda: cost(TRACE, "show", trace, "--stats"),
            "`view --overview`": lambda: overview(trace, 1),
            "`view --overview` again": lambda: overview(trace, 2),
            "`--request`": lambda: cost(TRACE, "show", trace, "--request", slowest["id"], "--no-state"),
            "`--step`": lambda: cost(TRACE, "show", trace, "--step", options.steps // 2, "--no-state"),
        }
        rounds = [[it() for it in commands.values()] for _ in range(REPEATS)]
    print_row("Command", "Seconds", "Against the first", "Peak memory", is_header=True)
    for number, name in enumerate(commands):
        seconds, ratio = median(it[number][0] for it in rounds), median(it[number][0] / it[0][0] for it in rounds)
        print_row(name, f"{seconds:.2f}", f"{ratio:.1f}x", f"{max(it[number][1] for it in rounds) / 1e3:.0f} MB")


if __name__ == "__main__":
    main()
