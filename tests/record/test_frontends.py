"""Record `LLM` and `AsyncLLM`, however they start their engine."""

import json

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    assert_the_replayed_model_gets_what_the_live_one_got,
    in_matrix,
    record_script,
    watching,
)
from vllm_trace.traces.lockstep import side_by_side

FORK, SPAWN = ({"VLLM_WORKER_MULTIPROC_METHOD": it} for it in ("fork", "spawn"))
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
WAYS = [
    in_matrix("0.17.1", "AsyncLLM", "async", FORK),
    in_matrix("0.20.1", "LLM", "sync", SPAWN),
    (NEWEST, "LLM", "async", IN_PROCESS),
    in_matrix("0.17.1", "LLM", "sync", IN_PROCESS),
    in_matrix("0.17.1", "LLM", "async", SPAWN),
    in_matrix("0.20.1", "AsyncLLM", "async", FORK),
    in_matrix("0.20.1", "LLM", "async", IN_PROCESS),
    in_matrix(NEWEST, "AsyncLLM", "sync", SPAWN),
    in_matrix(NEWEST, "LLM", "async", FORK),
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


PARALLEL = [
    in_matrix(NEWEST, "data"),
    in_matrix(NEWEST, "tensor"),
    in_matrix(NEWEST, "pipeline"),
    *(in_matrix("0.17.1", it) for it in ("data", "tensor", "pipeline")),
]


@pytest.mark.parametrize(("release", "parallelism"), PARALLEL)
def test_two_real_ranks_replay_exactly_with_a_stream_for_each_engine(session, tmp_path, release, parallelism):
    environment = FORK | {"VLLM_DP_MASTER_IP": "127.0.0.1"}
    done = record_script(release, tmp_path / "run", "frontends.py", "AsyncLLM", "async", parallelism, env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    traces = [vllm_trace.open_trace(tmp_path / "run", it) for it in vllm_trace.open_trace(tmp_path / "run").streams]
    summaries = list(map(vllm_trace.summarize, traces))
    assert sorted(it.data_parallel_rank for it in summaries) == ([0, 1] if parallelism == "data" else [0])
    tokens = {}
    for trace, summary in zip(traces, summaries, strict=True):
        result = session.replay(trace, output=tmp_path / trace.stream, checkpoint_every=3)
        assert (result.outcome, result.exact, result.steps > 5) == ("clean", True, True), result.reason
        assert result.worker
        assert session.replay(tmp_path / trace.stream, from_step=5).outcome == "clean"
        tokens |= {
            it.client_id: it.output_token_ids for it in (vllm_trace.find_request(trace, it) for it in summary.requests)
        }
    assert tokens == json.loads((tmp_path / "tokens.json").read_text())


@pytest.mark.parametrize("release", [in_matrix(NEWEST), in_matrix("0.17.1")])
def test_two_real_ranks_in_lockstep_replay_together(session, tmp_path, release):
    environment = FORK | {"VLLM_DP_MASTER_IP": "127.0.0.1"}
    done = record_script(release, tmp_path / "run", "frontends.py", "AsyncLLM", "async", "lockstep", env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    result = session.replay(tmp_path / "run", worker=release == NEWEST, tokenizer=str(tmp_path / "model"))
    assert (result.outcome, result.exact, result.warnings, result.clients) == ("clean", True, (), 3), result.reason
    turns = side_by_side(vllm_trace.open_trace(tmp_path / "run"), 1)
    assert {own.step is None for it in turns for own in it.ranks if own} == {True, False}, "no dummy batch"
