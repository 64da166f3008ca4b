"""What a trace must do on another release than its own."""

import tempfile
from pathlib import Path

import vllm_trace
from tests.support.known_cases import BY_RUNNER, CANNOT_RUN, ending_of, expected
from vllm_trace.engine.replayed_code import RUNNERS


def assert_it_gives_the_recorded_tokens(session, recording, release, target):
    """For a healthy recording. An abort may meet its request a few tokens later, if drafts are accepted otherwise."""
    result = session.replay(recording, vllm=release, output=target)
    assert result.outcome == "clean", result.reason
    recorded, replayed = vllm_trace.open_trace(recording), vllm_trace.open_trace(target)
    assert replayed.vllm == release
    for request_id in vllm_trace.summarize(recorded).requests:
        then, now = (vllm_trace.find_request(it, request_id) for it in (recorded, replayed))
        compared = slice(len(then.output_token_ids) if then.finish_reason == "abort" else None)
        assert (now.output_token_ids[compared], now.finish_reason) == (then.output_token_ids, then.finish_reason)
    return result


def assert_a_recorded_case_ends_as_its_scenario(session, recording, name, release):
    with tempfile.TemporaryDirectory() as folder:
        result = session.replay(recording, vllm=release, output=Path(folder, "trace"))
        runner = vllm_trace.open_trace(Path(folder, "trace")).header["worker"]["runner"] if result.worker else None
    runner = next((short for short, cls in RUNNERS.items() if cls == runner), None)
    assert ending_of(result) == BY_RUNNER.get((name, runner), expected(name, release)), (name, result.reason)
    if result.outcome == "clean" and result.baseline and result.baseline.failure:
        assert result.verdict == "fixed"
    assert (result.exit_code == 125) == (expected(name, release) == CANNOT_RUN)
