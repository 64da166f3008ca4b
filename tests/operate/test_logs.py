"""A log gives the same answer however it was pasted, and one that no replay can follow is answered at once."""

import json

import pytest

from tests.support import assert_refused, trace, trace_json
from vllm_trace.replayer.triage.known import all_known, known_like
from vllm_trace.replayer.triage.log import read_log
from vllm_trace.replayer.triage.tracebacks import Traceback
from vllm_trace.traces.raised import Frame
from vllm_trace.traces.scenario.reader import parse_scenario

SITE = "/usr/lib/python3.12/dist-packages/vllm"
START = [
    "non-default args: {'model': 'm', 'pipeline_parallel_size': 2, 'scheduling_policy': 'priority'}",
    "Initializing a V1 LLM engine (v0.20.1) with config: model='m', enable_prefix_caching=False, "
    "speculative_config=SpeculativeConfig(method='mtp', model='m', num_spec_tokens=3), max_seq_len=4096",
    "Dumping scheduler output for model execution: SchedulerOutput(scheduled_spec_decode_tokens={a: [-1]}, "
    "scheduled_encoder_inputs={}, finished_req_ids=['b'], kv_connector_metadata=null)",
]
CRASH = [
    "Traceback (most recent call last):",
    f'  File "{SITE}/v1/engine/core.py", line 500, in step',
    "    outputs = self.scheduler.update_from_output(",
    "              ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
    f'  File "{SITE}/v1/core/sched/scheduler.py", line 2000, in _update_from_kv_xfer_finished',
    "    assert req_id in self.requests",
    "AssertionError",
]
ECHO = [
    "Traceback (most recent call last):",
    f'  File "{SITE}/v1/engine/async_llm.py", line 660, in output_handler',
    "    outputs = await engine_core.get_output_async()",
    "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
]
REFUSED = [ECHO[0], f'  File "{SITE}/entrypoints/serving.py", line 9, in create', "    check()", "ValueError: too long"]
ENGINE = "(EngineCore_DP0 pid=71) ERROR 05-01 10:00:01 [core.py:1100] "
SERVER = "(APIServer pid=1) ERROR 05-01 10:00:01 [async_llm.py:700] "
WHOLE = START + CRASH


def prefixed(prefix, lines=WHOLE):
    return [prefix + it for it in lines]


PASTES = {
    "vLLM's prefixes": prefixed(ENGINE),
    "colours": prefixed("\x1b[0;36m(EngineCore pid=71)\x1b[0;0m \x1b[31mERROR\x1b[0m 05-01 10:00:01 [core.py:1] "),
    "colours that lost their escape": prefixed("[1;36m(EngineCore pid=71)[0;0m "),
    "kubectl": prefixed(f"[pod/vllm-0/server] 2026-05-01T10:00:01.123456789Z {ENGINE}"),
    "containerd": prefixed(f"2026-05-01T10:00:01.123456789+02:00 stderr F {ENGINE}"),
    "docker compose": prefixed(f"vllm-1  | {ENGINE}"),
    "Docker's JSON": [json.dumps({"log": f"{it}\n", "stream": "stderr"}) for it in prefixed(ENGINE)],
    "a prefix that we don't know": prefixed(f"May 01 10:00:01 gpu7 python[71]: {ENGINE}"),
    "torch's ranks": prefixed("[rank3]: "),
    "a bug report": ["It died.", "<details>", "```text", *START, "```", "and then", "```", *CRASH, "```", "</details>"],
    "a quotation": prefixed("> "),
    "after an error that the frontend survived": [*prefixed(SERVER, REFUSED), *prefixed(ENGINE)],
    "interleaved": [
        *prefixed(ENGINE, START),
        *(it for pair in zip(prefixed(SERVER, ECHO * 2), prefixed(ENGINE, CRASH), strict=False) for it in pair),
    ],
}


def test_a_plain_log_gives_its_version_its_settings_its_batch_and_its_traceback():
    log = read_log("\n".join(WHOLE))
    assert (log.version, log.has_all_arguments, log.batch) == ("0.20.1", True, ("drafts", "finished requests"))
    assert log.settings == {
        "pipeline_parallel_size": 2,
        "scheduling_policy": "priority",
        "enable_prefix_caching": False,
        "method": "mtp",
        "num_speculative_tokens": 3,
        "max_model_len": 4096,
    }
    assert (log.traceback.type, len(log.traceback.frames)) == ("AssertionError", 2)
    source = "assert req_id in self.requests"
    assert log.traceback.frames[-1] == Frame(
        "vllm/v1/core/sched/scheduler.py", 2000, "_update_from_kv_xfer_finished", source
    )


@pytest.mark.parametrize("paste", PASTES)
def test_a_log_reads_the_same_however_it_is_pasted(paste):
    assert read_log("\n".join(PASTES[paste])) == read_log("\n".join(WHOLE))


def test_the_flags_of_a_command_line_are_settings():
    command = """vllm serve m --no-async-scheduling --enable-lora \\
      --kv-transfer-config '{"kv_connector":"NixlConnector"}' -pp 4 --max-num-seqs=16"""
    assert read_log(command).settings == {
        "async_scheduling": False,
        "enable_lora": True,
        "kv_connector": "NixlConnector",
        "pipeline_parallel_size": 4,
        "max_num_seqs": 16,
    }


def test_a_traceback_that_was_shortened_by_hand_still_names_its_known_bug():
    text = 'AssertionError\nFile ".../sched/scheduler.py", in _update_from_kv_xfer_finished\nassert req_id in self.req'
    assert "example:43226-late-kv-transfer" in [it.bug.example for it in known_like(read_log(text).traceback)]
    other_line = Frame(
        "vllm/v1/core/sched/scheduler.py", 0, "_update_from_kv_xfer_finished", "assert req.is_finished()"
    )
    assert known_like(Traceback([other_line], "AssertionError")) == []


def test_each_known_crash_has_a_scenario_that_can_be_read(tmp_path):
    assert len(all_known()) > 15
    assert all(parse_scenario(it.scenario, tmp_path / "it.toml").sends() for it in all_known())


def ending_in(exception, frames=CRASH[:-1]):
    return "\n".join([*START, *frames, exception])


NO_SEARCH = {
    "CUDA fault": ending_in("torch.AcceleratorError: CUDA error: an illegal memory access was encountered"),
    "device-side assert": ending_in("RuntimeError: CUDA error: device-side assert triggered"),
    "NCCL fault": "[rank1]:[E501 ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout: WorkNCCL",
    "out-of-memory": ending_in("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    "no Python traceback": "\n".join(START),
    "another process died": "\n".join(START + ECHO),
    "create in vllm/entrypoints/serving.py": "\n".join(START + REFUSED),
    "does not say which vLLM": "\n".join(CRASH),
    "0.17.0 or later": "\n".join(WHOLE).replace("0.20.1", "0.11.2"),
}


@pytest.mark.parametrize("words", NO_SEARCH)
def test_a_log_with_nothing_to_aim_at_is_answered_without_an_engine(tmp_path, words):
    cache = tmp_path / "cache"
    code, told = trace_json("triage", "-", input=NO_SEARCH[words], env={"VLLMTRACE_CACHE": str(cache)}, cwd=tmp_path)
    assert (code, told["reproducer"], list(tmp_path.iterdir())) == (125, None, [])
    assert words in told["reason"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_log_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "log.txt").write_bytes("\r\n".join(prefixed(ENGINE, CRASH)).encode(encoding))
    assert trace_json("triage", tmp_path / "log.txt")[1]["failure"]["function"] == "_update_from_kv_xfer_finished"


def test_a_log_is_never_evaluated_and_its_text_stays_text(tmp_path):
    attack = f"non-default args: {{'max_num_seqs': __import__('os').mkdir({str(tmp_path / 'made')!r})}}\n"
    (tmp_path / "log").write_bytes(b"\xff\x00\n" + (attack + "\n".join(CRASH) + ": \x1b]0;title\x07 [red]").encode())
    done = trace("triage", tmp_path / "log")
    assert (done.returncode, (tmp_path / "made").exists()) == (125, False)
    assert "\x1b" not in done.stdout and "[red]" in done.stdout


def test_a_log_that_is_missing_or_empty_is_refused(tmp_path):
    assert_refused(trace("triage", tmp_path / "none"), "does not exist")
    assert_refused(trace("triage", "-", input=""), "empty")
