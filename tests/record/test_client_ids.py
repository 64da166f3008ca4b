"""`show --request` knows a request by every id that its client saw or sent."""

import contextlib
import http.client
import json

import pytest

import vllm_trace
from tests.support import events_of, scenario, trace, write_trace
from tests.support.serving import API_KEY, MODEL, recorded_server
from vllm_trace.traces import events as ev

HEX = "9f3a11c07be2d458"
REQUESTS = {
    # The engine's id less its random end: the external id, the response's id, and what the client sent.
    f"cmpl-{HEX}-0": (f"cmpl-{HEX}-0", f"cmpl-{HEX}", HEX),
    "cmpl-job-7-0": ("cmpl-job-7-0", "cmpl-job-7", "job-7"),
    "cmpl-job-0": ("cmpl-job-0", "cmpl-job", "job"),
    "chatcmpl-talk-7": ("chatcmpl-talk-7", "chatcmpl-talk-7", "talk-7"),
    "chatcmpl-talk": ("chatcmpl-talk", "chatcmpl-talk", "talk"),
    f"chatcmpl-{HEX[::-1]}_0": (f"chatcmpl-{HEX[::-1]}_0", f"chatcmpl-{HEX[::-1]}", HEX[::-1]),
    f"resp_{HEX}_0": (f"resp_{HEX}_0", f"resp_{HEX}", f"resp_{HEX}"),
    "embd-doc-0": ("embd-doc-0", "embd-doc", "doc"),
    f"cmpl-wide-0-{HEX}-beam-1": (f"cmpl-wide-0-{HEX}-beam-1", "cmpl-wide", "wide"),
    "offline-3": ("offline-3", "offline-3", "offline-3"),
}
SEVERAL = {
    "0_chatcmpl-two": "chatcmpl-two",
    "1_chatcmpl-two": "chatcmpl-two",
    "cmpl-batch-0": "cmpl-batch-0",
    "cmpl-batch-1": "cmpl-batch-1",
}


@pytest.fixture(scope="module")
def served(session, tmp_path_factory):
    """A scenario's run, with the ids that vLLM's frontend would have given."""
    folder = tmp_path_factory.mktemp("ids")
    external = {name: it[0] for name, it in REQUESTS.items()} | SEVERAL
    script = ",".join(f'{{do="submit", id="{name}-0badcafe", prompt="5", max_tokens=1}}' for name in external)
    session.replay(scenario(folder, "0.17.1", script), output=folder / "run")
    events = events_of(folder / "run")
    for _, _, event in events:
        if isinstance(event, ev.Submit):
            event.fields["external_req_id"] = external[event.request_id.removesuffix("-0badcafe")]
    return write_trace(folder / "served", events)


@pytest.mark.parametrize("name", REQUESTS)
def test_each_id_finds_its_request_and_no_other(served, name):
    for wanted in REQUESTS[name]:
        found = vllm_trace.find_request(vllm_trace.open_trace(served), wanted)
        assert (found.id, found.client_id, found.siblings) == (f"{name}-0badcafe", REQUESTS[name][1], [])


def test_an_id_with_several_prompts_or_choices_names_them_all(served):
    found = vllm_trace.find_request(vllm_trace.open_trace(served), "two")
    assert (found.id, found.siblings) == ("1_chatcmpl-two-0badcafe", ["0_chatcmpl-two-0badcafe"])
    shown = trace("show", served, "--request", "cmpl-batch", "--no-state").stdout
    assert "(the client saw cmpl-batch)" in shown
    assert "1 other request: cmpl-batch-0-0badcafe" in shown


def post(port, path, body, header):
    """Returns the id of the response."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    if header:
        headers["X-Request-Id"] = header
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps({"model": MODEL, **body}), headers)
        return json.load(connection.getresponse())["id"]


@pytest.mark.live
@pytest.mark.matrix
@pytest.mark.parametrize("release", ["0.17.1", "0.36.0"])
def test_the_ids_of_a_live_server(tmp_path, release):
    completion = {"prompt": "Hi", "max_tokens": 2}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    calls = [
        # The endpoint, the body, the X-Request-Id, and how many requests the engine gets.
        ("completions", completion, None, 1),
        ("completions", completion, "job-7", 1),
        ("completions", completion | {"request_id": "in-the-body"}, None, 1),
        ("completions", completion | {"prompt": ["Hi", "Ho"], "n": 2}, "four", 4),
        ("chat/completions", chat, None, 1),
        ("chat/completions", chat | {"n": 2}, "talk_2", 2),
        ("responses", {"input": "Hi", "max_output_tokens": 2}, None, 1),
        ("responses", {"input": "Hi", "max_output_tokens": 2, "request_id": "mine"}, None, 1),
    ]
    with recorded_server(tmp_path / "run", ["--vllm", release], []) as port:
        seen = [post(port, *call[:3]) for call in calls]
    recorded = vllm_trace.open_trace(tmp_path / "run")
    for response_id, (_, body, header, requests) in zip(seen, calls, strict=True):
        for wanted in filter(None, (response_id, header, body.get("request_id"))):
            found = vllm_trace.find_request(recorded, wanted)
            assert (found.client_id, 1 + len(found.siblings)) == (response_id, requests)
