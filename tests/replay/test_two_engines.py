"""Scenarios run a prefiller and a decoder with vLLM's own NIXL connectors, and their recordings can be joined."""

import re

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    ROOT,
    TRACE,
    altered,
    assert_refused,
    assert_the_fault_breaks_its_rule,
    in_ci,
    in_matrix,
    make_patch,
    scenario,
    trace,
    trace_json,
)
from tests.support.terminal import Terminal
from vllm_trace.replayer.checks import content
from vllm_trace.replayer.checks.connectors import hand_over, metrics
from vllm_trace.replayer.checks.leaks import FORGETS
from vllm_trace.replayer.compare.joined import SAME_PROMPT
from vllm_trace.replayer.features import kv_connector
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario.connectors import NIXL, NIXL_PUSH
from vllm_trace.traces.scenario.reader import parse_scenario, read_scenario
from vllm_trace.traces.scenario.writer import scenario_text

SIDES = "vllm/distributed/kv_transfer/kv_connector/v1/nixl/"
FIRST = '{do="submit", id="a", prompt="100-139", max_tokens=4},'
PREFILLED = FIRST + '{do="step", times=2, on="prefiller"},'
OVERWRITTEN = (
    '{do="submit", id="other", prompt="300-370", max_tokens=1, on="prefiller"}, {do="step", times=2, on="prefiller"},'
)
SMALL = "max_model_len = 80\nnum_gpu_blocks_override = 6\n"


def engines(connector=NIXL, more=""):
    return f'[engine]\nkv_transfer_config = {{kv_connector="{connector}"{more}}}\n'


def workers(prefiller, decoder):
    return f"tensor_parallel_size = {decoder}\n[prefiller]\ntensor_parallel_size = {prefiller}\n"


RECOMPUTES = engines(more=', kv_load_failure_policy="recompute"')


def events(run, stream, kind):
    return [it.event for it in vllm_trace.open_trace(run, stream).events() if isinstance(it.event, kind)]


def first_batch_of_the_decoder(run):
    return next((it.num_computed_tokens, it.num_scheduled_tokens) for it in events(run, "0", ev.Schedule) if it.req_ids)


@pytest.fixture(scope="module")
def saved(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    assert session.replay(scenario(folder, NEWEST, FIRST, engines()), output=folder / "run").outcome == "clean"
    return folder / "run"


@pytest.mark.parametrize(
    ("release", "connector"),
    [(NEWEST, NIXL), (NEWEST, NIXL_PUSH), in_matrix("0.22.1", NIXL), in_matrix("0.28.0", NIXL_PUSH)],
)
def test_the_decoder_computes_only_the_last_token_of_the_prompt(session, tmp_path, release, connector):
    result = session.replay(scenario(tmp_path, release, FIRST, engines(connector)), output=tmp_path / "run")
    assert result.outcome == "clean", result.reason
    assert first_batch_of_the_decoder(tmp_path / "run") == ([39], [1])
    joined = session.replay_both(tmp_path / "run", tmp_path / "run")
    assert (joined.outcome, joined.hand_overs, [it.exact for it in joined.runs]) == ("clean", 1, [True, True])
    assert [it.message for run in joined.runs for it in run.warnings if "connector" in it.rule] == []


@pytest.mark.parametrize("counts", [(2, 2), (1, 2), (4, 1)])
@pytest.mark.parametrize("release", [NEWEST, in_matrix("0.22.1"), in_matrix("0.28.0"), in_matrix("0.33.0")])
def test_each_worker_gets_its_heads_of_the_prompt(session, tmp_path, release, counts):
    source = scenario(tmp_path, release, FIRST + SECOND, engines() + workers(*counts))
    result = session.replay(source, output=tmp_path / "run")
    assert result.outcome == "clean", result.reason
    assert first_batch_of_the_decoder(tmp_path / "run") == ([39], [1])


@pytest.mark.parametrize("release", [in_matrix("0.22.1"), in_matrix("0.30.0"), NEWEST])
def test_nixl_hands_over_from_inside_a_multi_connector(session, tmp_path, release):
    inside = engines("MultiConnector", f', kv_connector_extra_config={{connectors=[{{kv_connector="{NIXL}"}}]}}')
    result = session.replay(scenario(tmp_path, release, FIRST, inside), output=tmp_path / "run")
    assert result.outcome == "clean", result.reason
    assert first_batch_of_the_decoder(tmp_path / "run") == ([39], [1])


MISHAPS = {
    "the read fails": PREFILLED + '{do="step", times=2}, {do="fail"},',
    "the prefiller dies before the handshake": PREFILLED + '{do="kill", engine="prefiller"},',
    "the prefiller dies during the read": PREFILLED + '{do="step", times=2}, {do="kill", engine="prefiller"},',
    "the lease lapses": PREFILLED + '{do="wait", seconds=31}, {do="step", on="prefiller"},' + OVERWRITTEN,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_after_a_mishap_the_decoder_computes_the_prompt_itself(session, tmp_path, mishap):
    source = scenario(
        tmp_path, NEWEST, MISHAPS[mishap] + '{do="drain"}, {do="expect", finished=["a"]},', RECOMPUTES + SMALL
    )
    result = session.replay(source, output=tmp_path / "run", worker=False)
    assert result.outcome == "clean", result.reason
    assert first_batch_of_the_decoder(tmp_path / "run") == ([0], [40])


@pytest.mark.parametrize(
    ("line", "by_the_lease"),
    [
        ('{do="network", notifications="late"}', False),
        ('{do="network", notifications="lost"}', True),
        ('{do="abort", id="a"}', True),
        ('{do="kill", engine="decoder"}', True),
    ],
)
def test_the_prefiller_frees_its_blocks_when_it_hears_or_the_lease_is_over(session, tmp_path, line, by_the_lease):
    script = PREFILLED + line + ', {do="step", times=2}, {do="land"}, {do="step", times=8},'
    assert (
        session.replay(scenario(tmp_path, NEWEST, script, engines()), output=tmp_path / "run", worker=False).outcome
        == "clean"
    )
    (freed,) = (it.batch for it in events(tmp_path / "run", "1", ev.ModelOutput) if it.finished_sending)
    assert freed > 12 and (freed > 13) == by_the_lease


SECOND = '{do="drain"}, {do="submit", id="b", prompt="100-160", max_tokens=1},'
FAULTS = {
    "no heartbeat is sent": (
        *(
            hand_over.TAKEN_OVER,
            FIRST + '{do="wait", seconds=5}, {do="step"},' * 8,
            engines(),
            f"{SIDES}pull_worker.py",
        ),
        ("self._send_heartbeats(metadata)", "pass"),
    ),
    "one failed read fails all after it": (
        *(hand_over.TAKEN_OVER, MISHAPS["the read fails"] + SECOND, RECOMPUTES, f"{SIDES}base_worker.py"),
        ("self._failed_remote_engines.add(meta.remote.engine_id)", "self._lease_safety_margin = 10**6"),
    ),
    "the prefiller takes the decoder's lease": (
        *(hand_over.LAPSES, PREFILLED + '{do="abort", id="a"},', engines(), f"{SIDES}pull_scheduler.py"),
        ("request_kv_blocks_ttl = self._kv_lease_duration", "request_kv_blocks_ttl = self.decoder_kv_blocks_ttl"),
    ),
    "the prefiller is not told of an abort": (
        hand_over.RELEASED,
        PREFILLED
        + '{do="submit", id="ahead", prompt="300-370", max_tokens=8, on="decoder"},'
        + '{do="step", times=3}, {do="abort", id="a"},',
        *(engines() + SMALL, f"{SIDES}pull_scheduler.py"),
        ("self._reqs_need_recv[request.request_id] = (request, [], (), False)", "pass"),
    ),
    "cached blocks are read again": (
        *(hand_over.READ_ONCE, FIRST + SECOND, engines(), f"{SIDES}pull_scheduler.py"),
        ("blocks.get_unhashed_block_ids_all_groups()", "blocks.get_block_ids()"),
    ),
    "a handle is not released": (
        *(FORGETS, FIRST + SECOND, engines(), f"{SIDES}base_worker.py"),
        (
            "record_transfer(res)\n                        self.nixl_wrapper.release_xfer_handle(handle)",
            "record_transfer(res)",
        ),
    ),
    "a transfer is not counted": (
        *(metrics.TRAFFIC, FIRST + SECOND, engines(), f"{SIDES}base_worker.py"),
        ("self.xfer_stats.record_transfer(res)", "pass"),
    ),
    "a heartbeat does not renew the lease": (
        hand_over.KEPT,
        FIRST + '{do="step", times=5},' + '{do="wait", seconds=5}, {do="step"},' * 8 + '{do="land"},',
        *(engines(), f"{SIDES}base_worker.py"),
        ("max(old, new_expiry)", "old"),
    ),
    "heartbeats go on for a request that has ended": (
        *(FORGETS, FIRST + SECOND, engines(), f"{SIDES}base_scheduler.py"),
        ("info.req_ids.discard(remote_id)", "pass"),
    ),
    "a next turn is computed again": (
        hand_over.NEXT_TURN,
        '{do="submit", id="a", prompt="100-119", max_tokens=5, says="120-124"},'
        + '{do="step", times=4}, {do="land"},' * 2
        + '{do="step", times=8}, {do="submit", id="b", prompt="100-140", max_tokens=2},',
        engines(more=", kv_connector_extra_config={bidirectional_kv_xfer=true, kv_recompute_threshold=8}"),
        f"{SIDES}pull_scheduler.py",
        ("count < self.kv_recompute_threshold", "count <= self.kv_recompute_threshold"),
    ),
    "a transfer that lands is counted as failed": (
        *(metrics.NO_FAILURES, FIRST, engines(), f"{SIDES}base_worker.py"),
        ("self.xfer_stats.record_transfer(res)", "self.xfer_stats.record_failed_transfer()"),
    ),
    "a failed transfer is not counted": (
        *(metrics.TRAFFIC, MISHAPS["the read fails"] + SECOND, RECOMPUTES, f"{SIDES}base_worker.py"),
        ("self.xfer_stats.record_failed_transfer()", "pass"),
    ),
    "a lease is cut short": (
        *(hand_over.KEPT, PREFILLED, engines(), f"{SIDES}base_worker.py"),
        ("if now >= expires and", "if now + 60 >= expires and"),
    ),
    "a lapsed lease is read": (
        *(content.OWN_KV, MISHAPS["the lease lapses"], engines() + SMALL, f"{SIDES}pull_worker.py"),
        ("return time.perf_counter() + self._lease_safety_margin >= deadline", "return False"),
    ),
    "a read is reported before it lands": (
        *(content.OWN_KV, PREFILLED + '{do="step", times=5},', engines(), f"{SIDES}base_worker.py"),
        ('if xfer_state == "DONE":', 'if xfer_state != "ERR":'),
    ),
    "the prefiller is not told": (
        *(hand_over.RELEASED, FIRST, engines(), f"{SIDES}pull_worker.py"),
        ("notified_req_ids.add(req_id)", "continue"),
    ),
    "nothing is loaded": (
        *(hand_over.TAKEN_OVER, FIRST, engines(), f"{SIDES}pull_scheduler.py"),
        ("actual = self._get_remote_prefill_token_count(request)", "actual = 0"),
    ),
    "a lease never ends": (
        *(hand_over.TRANSFERS_END, PREFILLED + '{do="abort", id="a"},', engines(), f"{SIDES}base_worker.py"),
        ("if now >= expires and", "if False and"),
    ),
    "every worker reads the first heads": (
        *(content.OWN_KV, FIRST, engines() + workers(1, 2), f"{SIDES}base_worker.py"),
        ("(remote, remote_offset)", "(remote, 0)"),
    ),
    "blocks are freed when the first worker has read them": (
        *(hand_over.KEPT, FIRST + '{do="step", times=8},', engines() + workers(1, 2), f"{SIDES}pull_worker.py"),
        ("expected_consumers=num_consumers", "expected_consumers=1"),
    ),
    "a push is over when the first worker has written": (
        content.OWN_KV,
        *(FIRST + '{do="step", times=8},', engines(NIXL_PUSH) + workers(2, 1), f"{SIDES}base_worker.py"),
        ("= len(senders)", "= 1"),
    ),
    "the handshake raises": (
        *(kv_connector.RAISES_NOTHING, FIRST, engines(), f"{SIDES}base_worker.py"),
        ("assert len(reply_parts) == 2", "assert len(reply_parts) == 3"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "a lease is cut short", "every worker reads the first heads"))
def test_a_fault_in_nixl_breaks_a_rule(session, tmp_path, fault):
    after = {"a lease never ends": [hand_over.LAPSES], "a lease is cut short": [metrics.NO_FAILURES]}.get(fault, [])
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], after=after)


@pytest.mark.matrix
def test_a_fix_on_the_prefiller_gets_a_verdict(session, tmp_path):
    source = ROOT / "benchmarks/bugs/50326-worker-clock-is-ahead.toml"
    fix = "self._reqs_to_send[req_id] = expiration_time", "self._reqs_to_send[req_id] = time.perf_counter() + 30"
    result = session.replay(source, patches=[make_patch(tmp_path, "0.26.0", f"{SIDES}pull_worker.py", fix)])
    assert (result.verdict, result.baseline.failure.engine) == ("fixed", "prefiller"), result.reason


@pytest.mark.matrix
def test_the_history_of_a_failure_tells_of_both_engines(session, tmp_path):
    _, script, tables, file, edit = FAULTS["a lapsed lease is read"]
    patch = make_patch(tmp_path, NEWEST, file, edit)
    result = session.replay(scenario(tmp_path, NEWEST, script, tables), patches=[patch], bisect=True)
    told = [it.text for it in result.bisect.history]
    assert result.failure.engine == "decoder"
    assert any(it.startswith("starts to load 40 tokens of 'a") for it in told), told
    assert any(re.match(r"\(prefiller, step \d+\) ", it) for it in told), told


def test_a_run_opens_no_socket_and_leaves_no_thread(session, tmp_path):
    source = scenario(tmp_path, NEWEST, FIRST, engines(NIXL_PUSH))
    watch = tmp_path / "watch.py"
    watch.write_text(
        "import sys, threading, zmq\n"
        "def refuse(*args, **kwargs): raise SystemExit('a socket, or too many threads')\n"
        "zmq.Context.socket = refuse\n"
        "start = threading.Thread.start\n"
        "threading.Thread.start = lambda self: refuse() if threading.active_count() > 12 else start(self)\n"
        "sys.addaudithook(lambda event, args: event in ('socket.bind', 'socket.connect') and refuse())\n"
    )
    for _ in range(4):
        assert session.replay(source, code=[watch], worker=False).outcome == "clean"


def test_show_follows_a_request_across_both_engines(saved):
    code, shown = trace_json("show", saved, saved, "--request", "a")
    ((source, target),) = [(it["source"], it["target"]) for it in shown["hand_overs"]]
    assert (code, [it["id"] for it in shown["requests"]]) == (0, ["a-00000001", "a"])
    assert source["offered"] < source["freed"] and target["load_started"] < target["load_ended"]
    assert_refused(trace("show", saved, saved, "--request", "b"), "no hand-over")
    assert_refused(trace("replay", saved, "example:42492"), "no prefiller and its decoder")


def test_the_viewer_goes_to_the_other_engine_and_back(saved):
    with Terminal([TRACE, "view", saved, saved, "--no-replay", "--step", "1"]) as terminal:
        terminal.wait_for("a-00000001", 60)
        terminal.type("o")
        terminal.wait_for("Request a ·", 60)
        terminal.type("o")
        terminal.wait_for("Request a-00000001", 60)
        terminal.type("q")
        assert terminal.exit_code() == 0


def test_the_join_finds_a_router_that_mixed_up_two_requests(session, saved, tmp_path):
    prefiller, decoder = (vllm_trace.open_trace(saved, it) for it in "10")
    other = [*range(100, 120), *range(500, 520)]
    altered(
        prefiller,
        tmp_path / "mixed",
        lambda it: isinstance(it.event, ev.Submit),
        lambda it: it._replace(prompt_token_ids=other),
    )
    joined = session.replay_both(tmp_path / "mixed", decoder)
    assert (joined.exit_code, [it.rule for it in joined.findings]) == (1, [SAME_PROMPT.words])
    assert "from position 20" in joined.findings[0].message


def test_the_decoders_recording_is_redacted(session, saved, tmp_path):
    assert session.redact(vllm_trace.open_trace(saved, "0"), tmp_path / "shared").proven


def test_a_scenario_for_two_engines_is_written_as_it_was_read(tmp_path):
    script = MISHAPS["the lease lapses"] + '{do="network", notifications="late"}, {do="kill", engine="decoder"},'
    read = read_scenario(scenario(tmp_path, NEWEST, script, engines() + "[prefiller]\nmax_num_seqs = 2"))
    text = scenario_text(read)
    assert scenario_text(parse_scenario(text, tmp_path)) == text and "[prefiller]\nmax_num_seqs = 2" in text


REFUSED = {
    "`on` is for a prefiller": (PREFILLED, ""),
    "`wait` is for a prefiller": (FIRST + '{do="wait", seconds=1},', ""),
    "Did you mean 'prefiller'": (FIRST + '{do="step", on="prefill"},', engines()),
    "'engine' is missing": (FIRST + '{do="kill"},', engines()),
    "past the limit of 10,000": (FIRST + '{do="wait", seconds=99999},', engines()),
    "share their block_size": (FIRST, engines() + "[prefiller]\nblock_size = 32"),
    "submitted twice": (FIRST * 2, engines()),
    "streaming input": (FIRST.replace("}", ", resumable=true}"), engines()),
    "kv_buffer_device": (FIRST, engines(more=', kv_buffer_device="cpu"')),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_two_engines_cannot_be_asked_is_refused(tmp_path, words):
    with pytest.raises(vllm_trace.InputError, match=words):
        read_scenario(scenario(tmp_path, NEWEST, *REFUSED[words]))
