"""`trace replay`."""

import click

from vllm_trace.cli import output


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--vllm", metavar="RELEASE", help="A release such as 0.17.1, or `latest`. [default: the input's own]")
@click.option("--patch", "patches", multiple=True, metavar="FILE", help="A unified diff against vLLM. Repeatable.")
@click.option("--bisect", is_flag=True, help="Find the first bad step, and show what led to it.")
@click.option("--worker/--no-worker", default=None, help="Replay the model runner too, or not. [default: if it can be]")
@click.option("-o", "--output", "target", metavar="TRACE", help="Save this run as a new trace.")
@click.option("--stream", metavar="N", help="Which engine, if the trace holds several. [default: one that crashed]")
@click.option("--code", multiple=True, metavar="FILE", help="Python that you trust, such as a custom scheduler.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def replay(
    source: str,
    vllm: str | None,
    patches: tuple[str, ...],
    bisect: bool,
    worker: bool | None,
    target: str | None,
    stream: str | None,
    code: tuple[str, ...],
    as_json: bool,
) -> int:
    """Run a trace, a scenario or example:NAME again on vLLM's own code, and check every step.

    \b
      trace replay example:42492 --bisect
      trace replay example:42492 --patch example:42492-fix

    Exit codes: 0 clean, 1 failed, 2 bad input, 125 can't judge.
    """
    from vllm_trace.cli.report import print_report
    from vllm_trace.replayer.session import Session

    with output.progress() as progress, Session(progress) as session:
        result = session.replay(
            source, vllm=vllm, patches=patches, bisect=bisect, worker=worker, output=target, stream=stream, code=code
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        print_report(result, source, patches)
        options = [
            ("--vllm", vllm),
            *(("--patch", it) for it in patches),
            ("--stream", stream),
            *(("--code", it) for it in code),
        ]
        again = ["replay", source, *(word for option in options if option[1] for word in option)]
        again += [] if worker is None else ["--worker" if worker else "--no-worker"]
        if result.failure is not None and not bisect:
            output.next_command(*again, "--bisect")
        elif result.failure is not None and not patches:
            output.next_command(*again, "--patch", _fix_for(source))
        elif target is not None or result.exact is not None:
            output.next_command("show", target or source)
    if result.truncated is not None:
        output.error(result.truncated)
    return result.exit_code


def _fix_for(source: str) -> str:
    from vllm_trace.traces.inputs import EXAMPLE, example_names

    fixes = [f"{EXAMPLE}{name}" for name in example_names(".patch")]
    return next((fix for fix in fixes if source.startswith(fix.removesuffix("-fix"))), "FIX.patch")
