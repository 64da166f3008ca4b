"""`trace record`: run a command, and record every vLLM EngineCore that it starts."""

import contextlib
import os
import signal
import time
from pathlib import Path

import click

from vllm_trace.cli.reports import output
from vllm_trace.recorder import settings
from vllm_trace.recorder.notice import say
from vllm_trace.traces.errors import InputError
from vllm_trace.tui.text import count


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o", "--output", "target", type=Path, metavar="TRACE", help="A new folder or .zip. [default: trace-DATE-TIME]"
)
@click.option(
    "--keep",
    metavar="SIZE",
    help="The trace never outgrows this, and drops its oldest part. Like 500MB, or `all`. [default: 2GB]",
)
@click.option("--redact", is_flag=True, help="Let no text reach the disk.")
@click.option("--no-follow", is_flag=True, help="Run no follower. It checks each step, but needs a spare core.")
@click.option("--vllm", metavar="ENGINE", help="Run COMMAND on this release, checkout or commit, on the CPU.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def record(
    target: Path | None, keep: str | None, redact: bool, no_follow: bool, vllm: str | None, command: tuple[str, ...]
) -> int:
    """Run COMMAND, and record every vLLM engine that it starts.

    \b
      trace record -o run -- vllm serve Qwen/Qwen3-32B -tp 8
      trace record --vllm latest -- vllm serve HuggingFaceTB/SmolLM2-135M-Instruct

    Signals are passed on, and the exit code is COMMAND's.
    """
    from vllm_trace.engine.process.serving import serving_environment
    from vllm_trace.engine.provision.checkouts import provided
    from vllm_trace.engine.provision.names import parse_engine
    from vllm_trace.recorder import command as recording
    from vllm_trace.traces.format.writer import new_trace

    own = _recorder_variables(keep, redact=redact, follow=not no_follow)
    target = target or Path(time.strftime("trace-%Y%m%d-%H%M%S"))
    with new_trace(target) as folder, contextlib.ExitStack() as stack:
        environment = dict(os.environ)
        if vllm is not None:
            with output.progress() as progress:
                installed = stack.enter_context(provided(parse_engine(vllm), progress))
                environment = stack.enter_context(serving_environment(installed, progress))
        status = recording.record(command, folder, environment | own)
    _report(target, command[0])
    if status < 0:
        # End by the same signal, so that a shell or a supervisor sees what it would have seen.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


def _recorder_variables(keep: str | None, *, redact: bool, follow: bool) -> dict[str, str]:
    """The options as environment variables. A typo in the user's own is refused here, before a server starts."""

    def refuse(complaint: str) -> None:
        raise InputError(complaint)

    settings.read_settings(refuse)
    try:
        given = {} if keep is None else {settings.KEEP: str(settings.parse_size(keep))}
    except ValueError as error:
        raise InputError(f"--keep: {error}.") from error
    return given | ({settings.REDACT: "1"} if redact else {}) | ({} if follow else {settings.FOLLOW: "0"})


def _report(target: Path, program: str) -> None:
    from vllm_trace.traces.format.reader import Trace

    if not (target.is_file() or any(target.glob("engine-*"))):
        say(
            f"{program} started no vLLM engine, so nothing was recorded. An engine is seen once it "
            "is up, and only in a Python that inherits PYTHONPATH: not under `python -I`, sudo or a container "
            "started from here."
        )
        return
    try:
        trace = Trace(target)
    except InputError as error:
        say(str(error))
        return
    say(f"recorded {count(len(trace.streams), 'engine')} of vLLM {trace.vllm} to {target}")
    output.next_command("replay", target, "--bisect", stderr=True)
