"""The `trace` command. Errors become one line and an exit code here, and nowhere else."""

import gc
import io
import os
import pkgutil
import sys
import traceback

import click

from vllm_trace.cli import commands
from vllm_trace.cli.reports import output
from vllm_trace.traces.errors import CannotJudge, TraceError

_VERBS = (
    *("record", "snapshot", "redact", "replay", "view", "show", "shrink", "export", "fuzz", "check"),
    *("triage", "engines", "examples"),
)


@click.group(
    commands=[pkgutil.resolve_name(f"{commands.__name__}.{verb}:{verb}") for verb in _VERBS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="vllm-trace")
def trace() -> None:
    """Record vLLM's scheduler in a live server, and replay it with no GPU and no weights.

    \b
    Try it:  trace replay example:42492 --bisect
             trace view example:42492
    """


def main() -> None:
    gc.set_threshold(50_000, 20, 20)  # imports and readers make a great many objects, and little garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id need not fit the terminal's encoding
    if _wants_json():
        sys.stdout = sys.stderr  # whatever a library prints
    try:
        sys.exit(trace.main(standalone_mode=False) or 0)
    except TraceError as error:
        _fail(str(error), error.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(2)
    except click.UsageError as error:
        _fail(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'trace'} --help`.", 2)
    except click.Abort:
        _fail("interrupted.", 130)
    except Exception as error:
        # Exit 1 would tell `git bisect run` that vLLM is bad.
        if os.environ.get("VLLMTRACE_DEBUG"):
            traceback.print_exc()
        advice = "Please report it; VLLMTRACE_DEBUG=1 shows where."
        _fail(f"vllm-trace itself failed with {type(error).__name__}: {error}. {advice}", CannotJudge.exit_code)


def _wants_json() -> bool:
    return "--json" in sys.argv and sys.argv[1] != "record"


def _fail(message: str, code: int) -> None:
    if _wants_json():
        output.print_json({"error": message, **({"outcome": "unknown"} if code == CannotJudge.exit_code else {})})
    output.error(message)
    sys.exit(code)


if __name__ == "__main__":
    main()
