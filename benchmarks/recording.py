"""What recording costs the server and the disk, against the same run unrecorded. See docs/figures.md."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from inside import inside, print_row


def costs(measure: Callable[..., Any], options: argparse.Namespace) -> None:
    columns = ("Running requests", "Bare scheduler, µs a step", "Recording adds", "Pickle at every step adds")
    print_row("vLLM", *columns, "Hold-up of the first step", "Of any other", "The packer", "Its memory", is_header=True)
    for running, it in measure("costs", *options.running).items():
        times = (f"{it['scheduler'] * 1e6:,.0f}", f"{it['recording']:.1%}", f"{it['pickle']:.1%}")
        held_up = (f"{it[name] * 1000:.1f} ms" for name in ("first", "held_up"))
        print_row(options.release, running, *times, *held_up, f"{it['packer']:.0%}", f"{it['packer MB']:.0f} MB")


def sizes(measure: Callable[..., Any], options: argparse.Namespace) -> None:
    """The prompts' bytes are what the files lose without their two columns. All else counts as generated tokens'."""
    loads = {"256 running": (256, 2000, "")} | ({"workload": (64, 10**9, options.workload)} if options.workload else {})
    print_row("vLLM", "Load", "Bytes a distinct prompt token", "Bytes a generated token", "In all", is_header=True)
    for name, load in loads.items():
        it, prompts = measure("sizes", *load), 0
        for path in options.trace.rglob("*.arrow"):
            table = pa.ipc.open_file(path).read_all()
            prompts += _packed_size(table) - _packed_size(table.drop_columns(["prompt_token_ids", "shared_prompt"]))
        rates = (prompts / it["prompts"], (it["bytes"] - prompts) / it["generated"])
        print_row(options.release, name, *(f"{rate:.2f}" for rate in rates), it)
    print(f"A step that only waits for a lookup: {measure('spinning', 200_000):.1f} bytes")


def _packed_size(table: Any) -> int:
    sink = pa.MockOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return int(sink.size())


def late_crash(measure: Callable[..., Any], options: argparse.Namespace) -> None:
    """A trace that is in the folder already is only replayed."""
    traces = {steps: options.trace.with_name(f"{steps}-steps") for steps in options.steps}
    for steps, trace in traces.items():
        if not trace.exists():
            print(f"{steps:,} steps: {measure('late_crash', steps, options.keep, options.paced)}", flush=True)
            options.trace.rename(trace)
    for steps, trace in [*traces.items()] * 3:
        began = time.monotonic()
        command = [Path(sys.executable).with_name("trace"), "replay", trace, "--bisect"]
        verdict = subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
        print(f"{steps:,} steps: {time.monotonic() - began:.1f} s, {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["costs", "sizes", "late-crash"])
    parser.add_argument("release")
    parser.add_argument("--running", type=int, nargs="+", default=[1, 32, 256, 2560], help="for costs")
    parser.add_argument("--workload", type=Path, help="for sizes")
    parser.add_argument("--steps", type=int, nargs="+", default=[100_000, 1_000_000], help="for late-crash")
    parser.add_argument("--keep", default="50MB", help="for late-crash")
    parser.add_argument("--paced", type=int, default=8000, help="for late-crash")
    parser.add_argument("--folder", type=Path, help="leave the traces here")
    options = parser.parse_args()
    with inside(options.release, "recorded.py") as call, tempfile.TemporaryDirectory() as folder:
        options.trace = Path(options.folder or folder, "run")

        def measure(what: str, *arguments: object) -> Any:
            shutil.rmtree(options.trace, ignore_errors=True)
            return call(what, options.trace, *arguments)

        globals()[options.what.replace("-", "_")](measure, options)


if __name__ == "__main__":
    main()
