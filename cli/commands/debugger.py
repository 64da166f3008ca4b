"""Python's debugger inside vLLM, for `trace replay --pdb` and the viewer's key."""

import contextlib

from vllm_trace.cli.reports import output
from vllm_trace.replayer.journal.subject import Subject


def debug(subject: Subject, step: int) -> bool:
    """Replay up to this step and stop in pdb. Returns False, after printing why, if the step is never reached."""
    from vllm_trace.replayer.session import Session

    with contextlib.ExitStack() as spinner:
        progress = spinner.enter_context(output.progress())
        stops = []

        def on_stop() -> None:
            spinner.close()
            stops.append(step)

        with (
            Session(lambda doing: None if stops else progress(doing)) as session,
            contextlib.suppress(KeyboardInterrupt),
        ):
            result = session.debug(subject, step, on_stop)
            if not stops:
                spinner.close()
                output.error(f"the replay never came to step {step}. {result.reason}")
    return bool(stops)
