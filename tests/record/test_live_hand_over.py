"""Record a real prefiller and a real decoder on the CPU, with the real NIXL between them, and replay both."""

import json
import os
import subprocess
import sys

import pytest

import vllm_trace
from tests.support import NEWEST, events_of, trace_json, watching
from tests.support.serving import SHARED, ask, free_port, recorded_server
from vllm_trace.traces import events as ev

pytestmark = [pytest.mark.live, pytest.mark.matrix]
PROMPTS = [SHARED + "one", "The capital of France is", SHARED + "and then one two"]


def server(target, role, packages):
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    path = os.pathsep.join([str(packages), watching(target)["PYTHONPATH"]])
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    environment = {**channel, "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "PYTHONPATH": path}
    flags = ["--kv-transfer-config", json.dumps(config), "--num-gpu-blocks-override", "32"]
    return recorded_server(target, ["--vllm", NEWEST], flags, environment=environment)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hand-over")
    packages, prefiller, decoder = (folder / it for it in ("packages", "prefiller", "decoder"))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages]
    subprocess.run([*install, "nixl==1.5.2", "nixl-cu12==1.5.2"], check=True)
    answers = []
    with server(prefiller, "kv_producer", packages) as first, server(decoder, "kv_consumer", packages) as second:
        for prompt in PROMPTS:
            request = {"prompt": prompt, "temperature": 0, "max_tokens": 1}
            prefilled = ask(first, "/v1/completions", request | {"kv_transfer_params": {"do_remote_decode": True}})
            request |= {"max_tokens": 6, "kv_transfer_params": prefilled.kv_transfer_params}
            answers.append((prefilled, ask(second, "/v1/completions", request)))
    return prefiller, decoder, answers


def test_the_decoder_went_on_from_the_prefillers_kv(served):
    _, decoder, answers = served
    assert len([it for it in events_of(decoder, ev.ModelOutput) if it.event.finished_recving]) == len(PROMPTS)
    assert [decoded.tokens[:1] for _, decoded in answers] == [prefilled.tokens for prefilled, _ in answers]
    assert "Paris" in answers[1][1].text


def test_each_replays_exactly_through_the_real_connector(session, served):
    for trace in served[:2]:
        result = session.replay(trace)
        assert (result.outcome, result.exact) == ("clean", True), result.reason
        assert [it.message for it in result.warnings if "connector" in it.rule] == []


def test_the_two_recordings_are_joined(served):
    prefiller, decoder, _ = served
    code, report = trace_json("replay", prefiller, decoder)
    assert (code, report["outcome"], report["hand_overs"]) == (0, "clean", len(PROMPTS))
    assert all(it.target.load_ended and it.source.freed for it in vllm_trace.hand_overs(prefiller, decoder))
