"""The checkpoints that a server takes itself: with salts and embeddings, during a pause, and under --redact."""

import os
import signal

import msgpack
import pytest

import vllm_trace
from tests.support import NEWEST, events_of, in_matrix, record_script
from tests.support.random_scenarios import random_scenario
from tests.support.recorded_setups import assert_replays_exactly, setup_trace_fixture  # noqa: F401
from tests.support.steady_server import steady_server, wait_for
from vllm_trace.traces import events as ev
from vllm_trace.traces.redaction.redactor import Redactor
from vllm_trace.traces.redaction.scheduler_state import UnknownState


def last_start(trace):
    origin = trace.origins()[-1]
    assert origin.is_checkpoint
    return origin.steps_before + 1


def hits(trace):
    """How many tokens each request found in the prefix cache."""
    batches = [it.event for it in trace.events() if isinstance(it.event, ev.Schedule)]
    return {name: it.num_computed_tokens[it.req_ids.index(name)] for it in batches for name in it.new_req_ids}


def test_salted_and_embedded_prompts_hit_blocks_from_before_the_checkpoint(session, setup_trace, tmp_path):
    trace = setup_trace("salts_and_embeddings")
    found = hits(trace)
    assert [found[it] for it in ("salted after", "embeds after", "next turn", "other tenant")] == [48, 32, 16, 0]
    assert "the tenant's own" not in repr([list(trace.events()), trace.checkpoint(2)])
    assert_replays_exactly(session, trace, from_step=last_start(trace), output=tmp_path / "saved", checkpoint_every=3)
    saved = vllm_trace.open_trace(tmp_path / "saved")
    assert len(saved.origins()) > 3
    for origin in saved.origins()[:4]:
        assert_replays_exactly(session, saved, from_step=origin.steps_before + 1)


@pytest.mark.parametrize(("name", "waiting", "asleep"), [("asleep", 0, ["kv_cache", "weights"]), ("draining", 1, [])])
def test_a_paused_engine_takes_a_checkpoint_and_goes_on_from_it(session, setup_trace, name, waiting, asleep):
    trace = setup_trace(name)
    extras = trace.checkpoint(2).header[ev.AT_CHECKPOINT]
    assert (len(extras["waiting_calls"]), extras["sleeping_tags"]) == (waiting, asleep)
    assert_replays_exactly(session, trace, from_step=last_start(trace))


def test_a_replay_takes_checkpoints_in_a_pause_and_other_code_starts_from_them(session, tmp_path):
    script = '{do="submit", id="a", prompt="10-50", max_tokens=9}, {do="step", times=2},'
    script += '{do="call", method="pause_scheduler", args=["wait", true]}, {do="step", times=12},'
    script += '{do="call", method="resume_scheduler"}, {do="submit", id="b", prompt="10-50", max_tokens=2}'
    (tmp_path / "s.toml").write_text(f'vllm = "0.17.1"\nscript = [{script}]\n')
    session.replay(tmp_path / "s.toml", output=tmp_path / "run", checkpoint_every=4, worker=False)
    assert vllm_trace.open_trace(tmp_path / "run").checkpoint(2).header[ev.AT_CHECKPOINT]["waiting_calls"]
    assert assert_replays_exactly(session, tmp_path / "run", from_step=5).first_step == 5
    other = session.replay(tmp_path / "run", from_step=5, vllm=NEWEST)
    assert (other.outcome, other.first_step) == ("clean", 5), other.reason


@pytest.mark.matrix
def test_with_redact_a_recording_goes_on_after_a_gap_and_after_a_killed_packer(session, tmp_path):
    environment = {"VLLMTRACE_REDACT": "1", "VLLMTRACE_FOLLOW": "0"}
    with (
        steady_server("0.17.1") as server,
        server.recording(tmp_path / "run", env=environment, pause=0.005, events={60: "our bug"}) as run,
    ):
        wait_for(lambda: run.said("to take a checkpoint") == 1)
        run.go_on(100)
        os.kill(run.packer(), signal.SIGKILL)
        wait_for(lambda: run.said("to take a checkpoint") == 2)
        run.go_on(100)
    trace = vllm_trace.open_trace(run.trace)
    checkpoints = [trace.checkpoint(it.segment) for it in trace.origins()[1:]]
    states = [msgpack.unpackb(it.state, strict_map_key=False) for it in checkpoints]
    everything = repr([events_of(run.trace), checkpoints, states])
    assert [it for it in ("customer", "house-model", "900, 901, 902") if it in everything] == []
    first, second = (session.replay(trace, from_step=it.step + 1) for it in checkpoints)
    assert (first.exact, "the packer died" in first.reason, first.steps > 50) == (True, True, True), first.reason
    assert (second.exact, second.outcome, second.steps > 50) == (True, "clean", True), second.reason


@pytest.mark.matrix
def test_with_redact_salts_embeddings_and_pauses_outlast_a_gap(session, tmp_path):
    names = ["salts_and_embeddings", "asleep", "draining"]
    record_script(NEWEST, tmp_path / "run", "setups.py", *names, env={"VLLMTRACE_REDACT": "1"})
    for stream in range(len(names)):
        trace = vllm_trace.open_trace(tmp_path / "run", str(stream))
        assert_replays_exactly(session, trace, from_step=last_start(trace))


def test_a_redacted_checkpoint_keeps_no_token_no_id_and_no_hash(setup_trace):
    real = setup_trace("salts_and_embeddings").checkpoint(2)
    redacted, _ = Redactor().redact_checkpoint(real)
    before, after = (set(leaves(msgpack.unpackb(it.state, strict_map_key=False))) for it in (real, redacted))
    private = {it for it in before if isinstance(it, bytes) and it} | {"short"}
    assert len(private) > 6
    assert private & after == set()


def leaves(data):
    if isinstance(data, list | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from leaves(item)
    else:
        yield data


def test_a_checkpoint_with_an_unknown_number_is_refused(setup_trace):
    real = setup_trace("draining").checkpoint(2)
    top, layouts, nodes = msgpack.unpackb(real.state, strict_map_key=False)
    layout = next(n for n, it in enumerate(layouts) if it[0].endswith(":Request"))
    layouts[layout][1].append("last_word")
    next(it for it in nodes if it[:2] == ["object", layout])[2].append(4711)
    with pytest.raises(UnknownState, match="last_word"):
        Redactor().redact_checkpoint(real._replace(state=msgpack.packb([top, layouts, nodes])))


@pytest.mark.parametrize("release", [in_matrix(it) for it in ("0.17.1", "0.20.1", "0.35.0", NEWEST)])
def test_every_number_in_the_checkpoints_of_random_runs_is_known(session, tmp_path, release):
    redacted = 0
    for seed in range(40):
        (tmp_path / f"{seed}.toml").write_text(random_scenario(seed, release, risky=True))
        session.replay(tmp_path / f"{seed}.toml", output=tmp_path / str(seed), checkpoint_every=4, worker=False)
        if (tmp_path / str(seed)).exists():
            trace = vllm_trace.open_trace(tmp_path / str(seed))
            for origin in trace.origins()[1:]:
                redacted += Redactor().redact_checkpoint(trace.checkpoint(origin.segment))[0].header["redacted"]
    assert redacted > 50
