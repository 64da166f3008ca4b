"""Build the bundle of the GPU check, and replay what comes back. See docs/gpu-check.md."""

import json
import sys
from pathlib import Path

import click
from bundle import build as build_bundle
from carried.check import RECORDING, REPORT, report_text

import vllm_trace
from vllm_trace.cli.reports import output
from vllm_trace.engine.provision.releases import parse_release


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option(
    "-o",
    "--output",
    "target",
    type=click.Path(dir_okay=False, path_type=Path),
    default="build/gpu-check.pyz",
    show_default=True,
)
@click.option("--vllm", default="latest", show_default=True, help="A release.")
@click.option("--python", default="3.12", show_default=True, help="The version that the GPU machine has.")
def build(target, vllm, python):
    """Write the bundle."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise vllm_trace.InputError(f"{target} can't be written: {error.strerror}. Choose another -o.") from error
    with output.progress() as progress:
        manifest = build_bundle(parse_release(vllm), python, target, progress)
    size = target.stat().st_size / 2**20
    print(f"{target}: {size:.1f} MiB, with vLLM {manifest['vllm']} and {len(manifest['packages'])} packages")
    print(f"Next, on the GPU machine: python3 {target} -o results")


@main.command()
@click.argument("results", type=click.Path(path_type=Path))
def replay(results):
    """Require that the check passed, and that its recording replays exactly, with the worker."""
    try:
        report = json.loads((results / REPORT).read_text())
        print(report_text(report), end="")
    except (OSError, ValueError, KeyError) as error:
        raise vllm_trace.InputError(f"{results} has no readable {REPORT}. Give the bundle's -o folder.") from error
    if report["problems"]:
        sys.exit(1)
    trace = vllm_trace.open_trace(results / RECORDING)
    served = {it: tokens for it, tokens in report["runs"]["unrecorded"]["tokens"].items() if tokens}
    requests = (vllm_trace.find_request(trace, it) for it in vllm_trace.summarize(trace).requests)
    if {it.id: it.output_token_ids for it in requests if it.output_token_ids} != served:
        print("FAILED  the recording does not hold the tokens that were served")
        sys.exit(1)
    with output.progress() as progress, vllm_trace.Session(progress) as session:
        result = session.replay(trace, worker=True)
    if not (result.exact and result.worker and result.outcome == "clean"):
        print(f"FAILED  {result.reason}\nNext: trace replay {results / RECORDING} --worker --bisect")
        sys.exit(1)
    print(f"PASSED  all {result.steps} steps replay exactly, with the worker")


try:
    main()
except vllm_trace.TraceError as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
