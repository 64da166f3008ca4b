"""`trace replay`: run a trace or a scenario on one vLLM or on a range of them, and print the outcome."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import InputError

if TYPE_CHECKING:
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.replayer.results import Result


@click.command()
@click.argument("source", metavar="INPUT")
@click.argument("other", required=False)
@click.option(
    "--vllm",
    metavar="ENGINE",
    help="A release (0.17.1, latest), a checkout (~/vllm), a revision (~/vllm@abc123), or a range "
    "(0.21.0..latest, ~/vllm@v1..main). [default: the input's own]",
)
@options.patches
@click.option(
    "--bisect", is_flag=True, help="Find the first bad step, and what led to it. On a range: find the boundary."
)
@options.worker
@click.option("-o", "--output", "target", metavar="TRACE", help="Save this run as a new trace.")
@click.option(
    "--from",
    "from_step",
    type=click.IntRange(1),
    metavar="N",
    help="Begin at the checkpoint before this step. [default: the one before a known failure, else the first]",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Run the recorded traffic under this engine argument, and compare. Repeatable.",
)
@options.tokenizer
@click.option("--pdb", is_flag=True, help="Then run it again, and stop in Python's debugger inside vLLM.")
@click.option("--step", type=click.IntRange(1), metavar="N", help="Where --pdb stops. [default: the first bad step]")
@options.stream
@options.code
@options.jobs
@options.ray
@options.as_json
def replay(
    source: str, other: str | None, target: str | None, pdb: bool, step: int | None, as_json: bool, **given: Any
) -> int:
    """Run a trace, a scenario or example:NAME again on vLLM's own code, and check every step.

    With OTHER, the two are the recordings of a prefiller and its decoder, and are joined.

    \b
      trace replay example:42492 --bisect
      trace replay example:42492 --patch example:42492-fix
      trace replay example:42492 --vllm 0.17.1..latest --bisect
      trace replay run --set max_num_seqs=64

    Exit codes: 0 clean (or a boundary was found), 1 failed, 2 bad input, 125 can't judge.
    """
    from vllm_trace.cli.reports.replay import print_report
    from vllm_trace.engine.provision.names import is_range
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.replayer.session import Session

    vllm, jobs, ray = given.pop("vllm"), given.pop("jobs"), given.pop("ray")
    settings, tokenizer = given.pop("settings"), given.pop("tokenizer")
    if tokenizer and (other or (vllm and is_range(vllm))):
        raise click.UsageError("--tokenizer is for one trace on one vLLM.")
    if settings:
        if other or pdb or step or jobs or ray or (vllm and is_range(vllm)):
            raise click.UsageError("--set is for one input on one vLLM, without --pdb.")
        return _what_if(source, settings, {**given, "vllm": vllm, "output": target, "tokenizer": tokenizer}, as_json)
    patches, bisect, worker = given["patches"], given["bisect"], given["worker"]
    again = ["replay", source, *output.flags("--patch", *patches), *output.flags("--stream", given["stream"])]
    again += output.flags("--code", *given["code"]) + output.flags("--from", given["from_step"])
    again += output.flags("--tokenizer", tokenizer)
    if worker is not None:
        again.append("--worker" if worker else "--no-worker")
    if (step and not pdb) or (pdb and as_json):
        raise click.UsageError("--pdb doesn't go with --json." if pdb else "--step says where --pdb stops. Add --pdb.")
    if (jobs or ray) and (bisect or vllm is None or not is_range(vllm)):
        raise click.UsageError("--jobs and --ray spread a sweep. Give --vllm a range, without --bisect.")
    if other is not None:
        if target or pdb or given["stream"] or given["from_step"] or (vllm and is_range(vllm)):
            raise click.UsageError("-o, --pdb, --from, --stream and a range are for one trace. Give only that one.")
        return _joined(source, other, {**given, "vllm": vllm}, as_json=as_json)
    if vllm is not None and is_range(vllm):
        if target is not None or pdb:
            what = "--pdb stops in one run" if pdb else "-o saves one run"
            raise click.UsageError(f"{what}, so it doesn't go with a range.")
        return _on_a_range(source, vllm, {**given, "jobs": jobs, "ray": ray}, again, as_json=as_json)
    with output.progress() as progress, Session(progress) as session:
        result = session.replay(source, vllm=vllm, output=target, tokenizer=tokenizer, **given)
    if as_json:
        output.print_json(result.to_json())
    else:
        print_report(result, source, patches)
        again += output.flags("--vllm", vllm)
        if pdb:
            _debug(result, Subject(source, given["stream"], vllm, patches, given["code"], worker), step)
        elif result.failure is not None and not bisect:
            output.next_command(*again, "--bisect")
        elif result.failure is not None and not patches:
            output.next_command(*again, "--patch", "FIX.patch" if vllm else _fix_for(source))
        elif target is not None or result.exact is not None:
            output.next_command("view", target or source)
    if result.truncated is not None:
        output.error(result.truncated)
    return result.exit_code


def _what_if(source: str, pairs: Sequence[str], given: dict[str, Any], as_json: bool) -> int:
    from vllm_trace.cli.reports.activity import print_what_if
    from vllm_trace.cli.reports.replay import print_report
    from vllm_trace.replayer.session import Session
    from vllm_trace.replayer.what_if.settings import parse_settings

    with output.progress() as progress, Session(progress) as session:
        result = session.what_if(source, parse_settings(pairs), **given)
    if as_json:
        output.print_json(result.to_json())
        return result.exit_code
    print_report(result, source, [*given["patches"], *pairs])
    if result.what_if is not None:
        print_what_if(result.what_if)
    if given["output"] and result.outcome != "unknown":
        output.next_command("show", given["output"], "--stats")
    return result.exit_code


def _joined(source: str, other: str, given: dict[str, Any], *, as_json: bool) -> int:
    from vllm_trace.cli.reports.replay import print_joined
    from vllm_trace.replayer.session import Session
    from vllm_trace.traces.hand_overs import label, open_both

    traces = open_both(source, other)
    with output.progress() as progress, Session(progress) as session:
        result = session.replay_both(*traces, **given)
    if as_json:
        output.print_json(result.to_json())
    else:
        print_joined(result, list(map(label, traces)), given["patches"])
        output.next_command("show", source, other)
    return result.exit_code


def _debug(result: "Result", subject: "Subject", step: int | None) -> None:
    from vllm_trace.cli.commands.debugger import debug

    failures = [it.step for it in (*result.findings, result.failure) if it is not None]
    last = max([result.first_step + result.steps - 1, *failures])
    if last and step is not None and step > last:
        raise InputError(f"the run has steps 1 to {last}, and no step {step}.")
    if last:
        output.line()
        debug(subject, step or min(failures, default=last))


def _on_a_range(source: str, engines: str, given: dict[str, Any], again: list[object], *, as_json: bool) -> int:
    from vllm_trace.cli.reports.replay import print_boundaries, print_range_row, short_hashes
    from vllm_trace.replayer.session import Session

    if not as_json:
        output.line((f"{'Bisecting' if given['bisect'] else 'Running'} {source} on {engines}", "bold"))
    with output.progress() as progress, Session(progress) as session:
        result = session.replay_range(source, engines, on_run=lambda it: print_range_row(it, as_json), **given)
    if as_json:
        output.print_json(result.to_json())
        return result.exit_code
    print_boundaries(result)
    checkout = "".join(engines.partition("@")[:2]) if "@" in engines else ""
    if result.boundaries:
        last = result.boundaries[-1]
        failing = last.before if last.change == "fixed" else last.after
        output.next_command(*again, "--vllm", checkout + short_hashes(failing), "--bisect")
    elif given["bisect"] and len(result.runs) < result.members:
        output.line(f"Without --bisect, all {result.members} are run.")
        output.next_command(*again, "--vllm", engines)
    return result.exit_code


def _fix_for(source: str) -> str:
    from vllm_trace.traces.inputs import EXAMPLE, example_names

    fixes = [f"{EXAMPLE}{name}" for name in example_names(".patch")]
    return next((fix for fix in fixes if source.startswith(fix.removesuffix("-fix"))), "FIX.patch")
