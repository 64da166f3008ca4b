"""Record `LLM` and `AsyncLLM`, however they start their engine."""

import json

import pytest
from support import assert_the_replayed_model_gets_what_the_live_one_got, in_matrix, record_script, watching

import vllm_trace

FORK, SPAWN = ({"VLLM_WORKER_MULTIPROC_METHOD": it} for it in ("fork", "spawn"))
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
WAYS = [
    ("0.17.1", "AsyncLLM", "async", FORK),
    ("0.20.1", "LLM", "sync", SPAWN),
    ("0.35.0", "LLM", "async", IN_PROCESS),
    in_matrix("0.17.1", "LLM", "sync", IN_PROCESS),
    in_matrix("0.17.1", "LLM", "async", SPAWN),
    in_matrix("0.20.1", "AsyncLLM", "async", FORK),
    in_matrix("0.20.1", "LLM", "async", IN_PROCESS),
    in_matrix("0.35.0", "AsyncLLM", "sync", SPAWN),
    in_matrix("0.35.0", "LLM", "async", FORK),
]


@pytest.mark.parametrize(("release", "frontend", "scheduling", "start"), WAYS)
def test_the_run_replays_exactly_and_shows_the_callers_tokens(session, tmp_path, release, frontend, scheduling, start):
    done = record_script(
        release, tmp_path / "run", "frontends.py", frontend, scheduling, env=start | watching(tmp_path / "run")
    )
    assert done.returncode == 0, done.stderr[-3000:]
    result = session.replay(tmp_path / "run")
    assert (result.outcome, result.exact, result.vllm) == ("clean", True, release), result.reason
    trace, tokens = vllm_trace.open_trace(tmp_path / "run"), json.loads((tmp_path / "tokens.json").read_text())
    assert {it: vllm_trace.find_request(trace, it).output_token_ids for it in tokens} == tokens
    assert vllm_trace.summarize(trace).generated_tokens == 18
    assert_the_replayed_model_gets_what_the_live_one_got(tmp_path / "run")
