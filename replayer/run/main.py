"""The entry point of an engine's process: import vLLM once, then make the calls that the tool sends."""

import os
import pkgutil
import sys
import traceback
from pathlib import Path

from vllm_trace.engine import line_probes
from vllm_trace.engine.process import bytecode
from vllm_trace.engine.process.channel import Channel, Returned
from vllm_trace.engine.process.resident import LISTENER, Resident
from vllm_trace.engine.process.spawn import importing_vllm
from vllm_trace.traces.errors import CannotJudge, TraceError


def main() -> None:
    if described := os.environ.pop(LISTENER, None):
        problem = _import_vllm()
        Resident(described).serve(stays=problem is None)
        channel = Channel()
    else:
        channel = Channel()
        problem = _import_vllm()
    if problem is not None:
        for _ in channel.calls():
            channel.send(CannotJudge(problem))
        return
    from vllm_trace.engine.standins import user_code

    line_probes.keep()
    for call in channel.calls():
        try:
            user_code.load(call.code)
            channel.send(Returned(pkgutil.resolve_name(f"vllm_trace.{call.function}")(*call.arguments)))
        except TraceError as error:
            channel.send(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} in {place.name}, line {place.lineno}: {error}"
            channel.send(CannotJudge(f"vllm-trace itself failed: {cause}. Please report it, with the input."))


def _import_vllm() -> str | None:
    """Returns what has gone wrong."""
    try:
        with importing_vllm():
            bytecode.install(sys.argv[1], Path(sys.argv[2]), frozenset(sys.argv[3:]))
            from vllm_trace.engine.worker.kernels import launch as kernels

            kernels.install()
            import vllm_trace.replayer.run.job  # noqa: F401
    except Exception as error:
        return _why_no_import(error, sys.argv[1])
    return None


def _why_no_import(error: Exception, source: str) -> str:
    own = [it for it in traceback.extract_tb(error.__traceback__) if it.filename.startswith(source)]
    place = f" in {Path(own[-1].filename).relative_to(source)}, line {own[-1].lineno}" if own else ""
    cause = f"{type(error).__name__}{place}: {' '.join(str(error).split())[:400].rstrip('.')}"
    return f"this vLLM can't be imported. It raises {cause}. If that is your change's doing, correct it."


if __name__ == "__main__":
    main()
