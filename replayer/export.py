"""`trace export`: an input as a scenario, as one of two kinds of test, or as a timeline."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_trace.replayer.compare.outcomes import result_alone
from vllm_trace.replayer.failure import Signature
from vllm_trace.replayer.results import Result
from vllm_trace.replayer.shrink.start import InputRun
from vllm_trace.replayer.vllm_test.trial import failure_of
from vllm_trace.replayer.vllm_test.writer import Story, text_of_a_test
from vllm_trace.traces.activity.run import clock_of
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.limits import TEXT_BYTES
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text
from vllm_trace.traces.text import new_file, replace_text
from vllm_trace.traces.timeline import Mark, write_timeline

FORMATS = ("scenario", "pytest", "vllm-test", "perfetto")

_TEST = '''\
"""A regression test for vLLM that needs no GPU.

It needs vllm-trace: run `pip install .` in a clone of that. pytest then tests the vLLM at hand, or --trace-vllm ENGINE.
"""

SCENARIO = r\'\'\'
{scenario}\'\'\'


def test_{name}(replay_cleanly):
    replay_cleanly(SCENARIO{options})
'''


@dataclass(frozen=True)
class Exported:
    file: str
    faithful: bool
    """The file ends as the input does: in the same failure, or clean."""
    reason: str


def as_a_timeline(source: Trace | Scenario, output: Path, replay: Callable[[Path], Result]) -> Exported:
    """A trace is only read. `replay` runs a scenario, and saves the run."""
    with tempfile.TemporaryDirectory() as folder:
        marks: list[Mark]
        if isinstance(source, Trace):
            trace, marks = source, [(it.step, it.request, "check", it.rule) for it in source.live_findings()]
        else:
            if (result := replay(Path(folder, "run"))).outcome == "unknown":
                raise CannotJudge(result.reason)
            trace = Trace(Path(folder, "run"))
            marks = [(it.step, it.request, it.kind, it.rule) for it in result.findings]
        with new_file(output) as file:
            write_timeline(file, trace.events(), marks, clock_of(trace).started)
    reason = "Open it at https://ui.perfetto.dev, which reads it in your browser."
    return Exported(str(output), trace.truncation is None, f"{trace.truncation or ''} {reason}".strip())


def as_a_scenario(
    input_run: InputRun, release: str | None, output: Path, *, as_a_test: bool, replay: Callable[[Path], Result]
) -> Exported:
    """The scenario is replayed from its text, to see whether it ends as the input does."""
    original, scenario = result_alone(input_run.done), input_run.whole
    text = scenario_text(replace(scenario, vllm=release))
    if len(text) > TEXT_BYTES:
        raise CannotJudge(
            f"as a scenario it is past the limit of {TEXT_BYTES >> 20} MiB. Cut it down with `trace shrink`."
        )
    with tempfile.TemporaryDirectory() as folder:
        replace_text(Path(folder, "exported.toml"), text)
        again = replay(Path(folder, "exported.toml"))
    if as_a_test:
        options = ", worker=False" if not again.worker and again.outcome == "failed" else ""
        if code := input_run.engine.code:
            options += f", code={[os.path.relpath(it) for it in code]!r}"
        text = _TEST.format(scenario=text.replace("'", "\\u0027"), name=_test_name(output), options=options)
    replace_text(output, text)
    if original.outcome == "unknown" or (original.outcome, original.signature) != (again.outcome, again.signature):
        omitted = input_run.done.run.transcript.omitted if input_run.done.run.transcript else ""
        return Exported(str(output), False, f"The input: {original.reason} The scenario: {again.reason}{omitted}")
    ending = "fails in the same way" if again.failure else "is clean, as the input is"
    return Exported(str(output), True, f"Replayed on vLLM {again.vllm}, it {ending}.")


def as_a_vllm_test(input_run: InputRun, output: Path) -> Exported:
    """The test is run first, and is written only if it ends as the input does."""
    try:
        text, reason = _tried_test(input_run, _test_name(output))
    except CannotJudge as error:
        advice = "`--to pytest` writes a test that replays it with vllm-trace."
        raise CannotJudge(f"this run can't be put as a scheduler test: {error} {advice}") from error
    replace_text(output, text)
    return Exported(str(output), True, reason)


def _tried_test(input_run: InputRun, name: str) -> tuple[str, str]:
    original, engine = result_alone(input_run.done), input_run.engine
    if original.outcome == "unknown":
        raise CannotJudge(original.reason)
    if engine.code:
        raise CannotJudge("it needs your own --code.")
    story: Story = engine.call("replayer.vllm_test.story:story_of", input_run.whole)
    alone, whole = Signature.of(story.run.failure, story.run.findings), original.signature
    # After a broken rule of the scheduler's, the model runner may crash before the scheduler itself would.
    crashes_later = alone.exception and alone.cause == whole.cause
    if original.failure and not (crashes_later or alone.reproduces(whole)):
        raise CannotJudge("it fails in this way only with the model runner, which such a test doesn't have.")
    text = text_of_a_test(story, name)
    engine.progress("Running the test")
    raised, failure = failure_of(text, engine.installed, engine.installed.source, engine.progress), story.run.failure
    if failure is None and raised is None:
        return text, f"Run with pytest on vLLM {engine.name}, it passes, as the input is clean."
    if failure is None:
        raise CannotJudge(f"the input is clean, but the test fails with {raised}.")
    if raised is None:
        fault = failure.summary if isinstance(failure, Raised) else f"the broken rule ({failure.rule})"
        raise CannotJudge(f"{fault} does not show in what the scheduler returns, so the test would pass.")
    is_an_assertion = raised.function is None and raised.message.startswith(("assert", "AssertionError"))
    if not is_an_assertion and not (isinstance(failure, Raised) and raised.function == failure.function):
        raise CannotJudge(f"the test fails in another way than the input, with {raised}.")
    return text, f"Run with pytest on vLLM {engine.name}, it fails with {raised}."


def _test_name(output: Path) -> str:
    return "_".join(re.findall("[a-z0-9]+", output.stem.lower().removeprefix("test"))) or "scenario"
