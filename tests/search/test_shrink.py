import json
import signal
import subprocess
import time

import pytest

import vllm_trace
from tests.support import (
    SCHEDULER,
    TRACE,
    assert_refused,
    case,
    events_of,
    in_ci,
    make_patch,
    scenario,
    trace,
    trace_json,
)
from tests.support.buried import FOUNDING, buried
from vllm_trace.replayer.failure import Signature
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.reader import read_scenario
from vllm_trace.traces.scenario.renaming import tokens_of

NEEDS = {
    "42492": {"async scheduling", "an abort", "a reused id", "a chunked prompt"},
    "42490": {"async scheduling", "drafts", "streaming input"},
    "42760": {"async scheduling", "drafts", "streaming input", "a chunked prompt", "the worker"},
    "43226": {"an abort", "a KV connector", "a KV load", "a KV save"},
}


def signature(result):
    return Signature.of(result.failure if result.failure.kind == "exception" else None, result.findings)


@pytest.mark.parametrize("bug", in_ci(FOUNDING, "42492"))
def test_a_buried_bug_comes_out_small_private_and_the_same(session, tmp_path, bug):
    recording, original = buried(session, bug, tmp_path, 20)
    assert signature(original) == signature(session.replay(f"example:{bug}"))
    done = session.shrink(recording, tmp_path / "small.toml", jobs=1)
    small = read_scenario(tmp_path / "small.toml")
    assert done.before.requests > 20
    assert len(small.actions()) == done.after.actions <= 10
    assert signature(session.replay(tmp_path / "small.toml")) == signature(original)
    assert set(done.needs) == NEEDS[bug]
    assert "prefix caching" in done.not_needed
    held = [it.event.prompt_token_ids for it in events_of(recording, ev.Submit)]
    held += [tokens for it in events_of(recording, ev.Output) for tokens in it.event.token_ids]
    assert tokens_of(small).isdisjoint(token for tokens in held for token in tokens)
    assert "secret" not in done.scenario
    assert session.replay(tmp_path / "small.toml", patches=[f"example:{bug}-fix"]).verdict == "fixed"


def test_the_pool_is_scaled_down_where_pressure_is_the_cause(session, tmp_path):
    """Forty loads fill a pool of 200 blocks, and none can finish its prompt."""
    line = '{{do="submit", id="r{0}", prompt="{1}-{2}", max_tokens=2, kv_load=80}},'
    script = "\n".join(line.format(n, 500 * n + 3, 500 * n + 200) for n in range(45))
    source = scenario(tmp_path, "0.17.1", script, "[engine]\nnum_gpu_blocks_override = 201")
    done = session.shrink(source, tmp_path / "small.toml", jobs=1)
    assert done.failure.kind == "stall"
    assert done.after.requests == 2
    assert read_scenario(tmp_path / "small.toml").setting("num_gpu_blocks_override") <= 8
    assert {"a tight block pool", "a KV load"} <= set(done.needs)


def test_a_request_that_had_to_queue_is_still_met_in_flight(session, tmp_path):
    others = "\n".join(f'{{do="submit", id="r{n}", prompt="{n + 3}", max_tokens=5}},' for n in range(30))
    race = '{do="submit", id="a", prompt="100-107"}, {do="step", times=185}, {do="abort", id="a"},'
    race += '{do="submit", id="a", prompt="200-207"}'
    settings = "[engine]\nasync_scheduling = true\nmax_num_seqs = 1"
    source = scenario(tmp_path, "0.17.1", others + race, settings)
    assert session.replay(source).findings[0].kind == "lifetime"
    done = session.shrink(source, tmp_path / "small.toml", jobs=1)
    assert (done.after.requests, done.after.actions) == (1, 4)
    assert "the limit of max_num_seqs" in done.not_needed


def test_a_prefix_that_is_shared_with_an_answer_survives_new_tokens(session, tmp_path):
    source = tmp_path / "case.toml"
    source.write_text(case("49377").read_text().replace("0.31.0", "0.17.1"))
    done = session.shrink(source, tmp_path / "small.toml", jobs=1)
    assert {"prefix caching", "streaming input"} <= set(done.needs)
    assert tokens_of(read_scenario(tmp_path / "small.toml")).isdisjoint(tokens_of(read_scenario(source)))


def test_a_connector_that_reports_what_it_was_never_asked_is_kept(session, tmp_path):
    script = '{do="submit", id="a", prompt="5-9", max_tokens=1, kv_load=0}, {do="submit", id="b", prompt="20-29"},'
    source = scenario(tmp_path, "0.17.1", script + '{do="step", times=3}, {do="kv_done", saved=["a"]}')
    done = session.shrink(source, tmp_path / "small.toml", jobs=1)
    assert done.failure.function == "_update_from_kv_xfer_finished"
    assert "kv_done" in done.scenario


@pytest.mark.matrix
def test_a_failure_that_a_patch_brings_in_and_a_fix_that_must_hold(session, tmp_path):
    limit = ("if len(self.running) == self.max_num_running_reqs:", "if len(self.running) > 99:")
    patch = make_patch(tmp_path, "0.17.1", SCHEDULER, limit)
    script = "\n".join(f'{{do="submit", id="r{n}", prompt="{n + 3}-40"}},' for n in range(12))
    done = session.shrink(scenario(tmp_path, "0.17.1", script), tmp_path / "small.toml", patches=[patch], jobs=1)
    assert done.after.requests == 2
    assert "the limit of max_num_seqs" in done.needs
    with pytest.raises(vllm_trace.InputError, match="not clean under --fixed-by"):
        session.shrink("example:42492", tmp_path / "other.toml", fixed_by=["example:42490-fix"], jobs=1)
    assert not (tmp_path / "other.toml").exists()


def test_the_result_can_be_read_though_only_one_of_its_requests_has_to_pool(session, tmp_path):
    """The patch fails a pooling request that runs behind any other."""
    line = "if len(self.running) == self.max_num_running_reqs:"
    fault = f"assert not (self.running and self.waiting and self.waiting.peek_request().pooling_params)\n{' ' * 16}"
    patch = make_patch(tmp_path, "0.17.1", SCHEDULER, (line, fault + line))
    script = "\n".join(f'{{do="submit", id="r{n}", prompt="{n + 3}-9", pooling=true}},' for n in range(3))
    source = scenario(tmp_path, "0.17.1", script, "[engine]\nmax_num_seqs = 4")
    done = session.shrink(source, tmp_path / "small.toml", patches=[patch], jobs=1)
    assert "pooling" in done.needs
    assert [it.pooling for it in read_scenario(tmp_path / "small.toml").sends()] == [True, True]


@pytest.mark.matrix
def test_two_cores_give_what_one_gives(session, tmp_path):
    code, told = trace_json("shrink", "example:42760", "-o", tmp_path / "two.toml", "--jobs", 2)
    assert code == 0
    assert told["scenario"] == session.shrink("example:42760", tmp_path / "one.toml", jobs=1).scenario
    assert told["scenario"] == (tmp_path / "two.toml").read_text()


@pytest.mark.matrix
def test_ctrl_c_keeps_the_best_so_far(session, tmp_path):
    line = '{{do="submit", id="secret{0}", prompt="{1}-{2}", max_tokens=2, kv_load=80}},'
    script = "\n".join(line.format(n, 300 * n + 3, 300 * n + 200) for n in range(90))
    source = scenario(tmp_path, "0.17.1", script, "[engine]\nnum_gpu_blocks_override = 401\nmax_num_seqs = 128")
    command = [TRACE, "shrink", source, "-o", tmp_path / "small.toml", "-j", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "small.toml").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, json.loads(out)["interrupted"]) == (130, True), err
    assert "secret" not in (tmp_path / "small.toml").read_text()
    assert session.replay(tmp_path / "small.toml").failure.kind == "stall"


def test_what_cannot_be_shrunk_is_refused_and_nothing_is_overwritten(session, tmp_path):
    with pytest.raises(vllm_trace.InputError, match="no failure to shrink"):
        session.shrink(case("healthy-speculation"), tmp_path / "small.toml", jobs=1)
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.toml").write_text("mine")
    assert_refused(trace("shrink", "example:42492", "-o", tmp_path / "mine.toml"), "already exists")
    assert_refused(trace("shrink", "example:42492", "-o", tmp_path / "no/such.toml"), "no folder")
    assert_refused(trace("shrink", "example:42492", "-o", tmp_path / "x", "--vllm", "0.17.1..latest"), "range")
    assert (tmp_path / "mine.toml").read_text() == "mine"


def test_a_crash_is_freed_of_an_earlier_finding_about_another_request(session, tmp_path):
    text = case("42492-reused-id-assert").read_text()
    session_bug = '{do="submit", id="s", prompt="5", max_tokens=3, resumable=true}, {do="drain"},'
    session_bug += '{do="update", id="s", prompt="6", max_tokens=1},'
    (tmp_path / "two.toml").write_text(text.replace("script = [", f'script = [{session_bug} {{do="drain"}},'))
    both = session.replay(tmp_path / "two.toml", output=tmp_path / "run")
    assert (both.findings[0].request, both.failure.request) == ("s", "a")
    done = session.shrink(tmp_path / "run", tmp_path / "small.toml", jobs=1)
    assert (done.left_out, set(done.needs)) == (both.findings[0], NEEDS["42492"])
