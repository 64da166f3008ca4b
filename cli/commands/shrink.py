"""`trace shrink`: reduce a failing trace or scenario to a minimal scenario."""

from typing import Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.cli.reports import output


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("-o", "--output", "target", required=True, metavar="SCENARIO", help="A new .toml file.")
@options.one_engine
@options.patches
@click.option("--fixed-by", multiple=True, metavar="FILE", help="A patch under which the result has to be clean.")
@options.worker
@options.stream
@options.code
@options.jobs
@options.ray
@options.as_json
def shrink(source: str, target: str, as_json: bool, **given: Any) -> int:
    """Cut a failing trace or scenario down to the smallest scenario that fails in the same way.

    The result holds none of the input's tokens, ids or text. Ctrl-C keeps the best so far.

    Exit codes: 0 written, 2 bad input or nothing fails, 125 the failure can't be kept, 130 interrupted.
    """
    from vllm_trace.replayer.session import Session

    with output.progress(every=10) as progress, Session(progress) as session:
        done = session.shrink(source, target, **given)
    if as_json:
        output.print_json(done.to_json())
    else:
        state = ("INTERRUPTED", "bold yellow") if done.interrupted else ("SHRUNK", "bold green")
        output.line(state, f"  from {done.before} to {done.after}, in {done.tries:,} tries")
        output.line()
        for line in done.scenario.splitlines() if done.after.actions <= 40 else ():
            output.line(line)
        if not done.interrupted:
            output.line()
            needed = ", ".join(done.needs) or "nothing special"
            output.table([("Needed", needed), ("Not needed", ", ".join(done.not_needed))])
        if (it := done.left_out) is not None:
            output.warning(f"the crash doesn't need the {it.kind} finding of step {it.step}, which may be another bug.")
        flags = output.flags("--vllm", given["vllm"]) + ([] if done.worker else ["--no-worker"])
        flags += output.flags("--patch", *given["patches"]) + output.flags("--code", *given["code"])
        if done.interrupted:
            output.next_command("shrink", target, *flags, "-o", "SMALLER.toml")
        elif given["patches"]:
            output.next_command("replay", target, *flags, "--bisect")
        else:
            output.next_command("export", target, *flags, "--to", "pytest", "-o", "test_regression.py")
    return 130 if done.interrupted else 0
