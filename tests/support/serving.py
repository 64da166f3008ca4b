"""Start a recorded `vllm serve` on loopback, and be its clients."""

import collections
import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.support import TRACE, WATCHED_WORKER, watching

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
API_KEY = "sk-0123-not-for-the-trace"
# Twelve blocks are too few for these clients, so some are preempted.
FLAGS = ["--max-model-len", "128", "--block-size", "16", "--num-gpu-blocks-override", "12"]
FLAGS += ["--speculative-config", json.dumps(NGRAM), "--api-key", API_KEY]
SHARED = "Here is a list that goes round and round: one two three, one two three, one two three, one two three, "
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


@dataclass
class Answer:
    id: str = ""
    prompt: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    kv_transfer_params: dict | None = None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def recorded_server(target, record_flags, flags, wrapper=(), environment=None, usual=FLAGS):
    port = free_port()
    serve = ["vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", str(port), *usual, *flags]
    serve += ["--worker-cls", WATCHED_WORKER] * ("--vllm" in record_flags)
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    log = target.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [TRACE, "record", "-o", target, *record_flags, "--", *wrapper, *serve],
            stdout=output,
            stderr=output,
            env={**os.environ, **quiet, **watching(target), **(environment or {})},
            cwd=target.parent,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while not _is_up(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield port
        process.terminate()
        process.wait(120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _is_up(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def ask(port, path, body, hang_up_after=None):
    answer = Answer()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        connection.request("POST", path, json.dumps({"model": MODEL, "return_token_ids": True, **body}), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        chunks = (
            (line[6:] for line in response if line.startswith(b"data: {")) if body.get("stream") else [response.read()]
        )
        for chunk in map(json.loads, chunks):
            (choice,) = chunk["choices"]
            answer.id, answer.finish_reason = chunk["id"], choice["finish_reason"]
            answer.kv_transfer_params = chunk.get("kv_transfer_params")
            answer.prompt = answer.prompt or chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
            answer.tokens += choice.get("token_ids") or []
            answer.text += choice.get("text") or choice.get("message", {}).get("content") or ""
            if hang_up_after is not None and len(answer.tokens) >= hang_up_after:
                break
        response.close()
    return answer


def talk(port, body, hang_up_after=None):
    """A completion, as its id and the text of each choice."""
    texts, response_id = collections.defaultdict(str), None
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        connection.request("POST", "/v1/completions", json.dumps({"model": MODEL, **body}), headers)
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            lines = (
                (it[6:] for it in response if it.startswith(b"data: {")) if body.get("stream") else [response.read()]
            )
            for chunk in map(json.loads, itertools.islice(lines, hang_up_after)):
                response_id = chunk["id"]
                for choice in chunk["choices"]:
                    texts[choice["index"]] += choice["text"]
    return response_id, [texts[it] for it in sorted(texts)]


def talkers(port):
    """One after the other: stop strings with and without a stream, two choices, and two that are left early."""
    counting = {"prompt": "one two three, one two three, one", "max_tokens": 12, "temperature": 0}
    two = {"prompt": "The largest city in Italy is", "n": 2, "seed": 1, "max_tokens": 6, "stream": True}
    return {
        "stops": talk(port, {**counting, "stop": ["ur, a"]}),
        "stops streaming": talk(port, {**counting, "stop": [" so", "zzz"], "stream": True}),
        "two": talk(port, two),
        "two leave": talk(port, {**two, "max_tokens": 80, "ignore_eos": True}, 4),
    }


def crowd(port):
    """Concurrent clients: plain, streaming, sampling with logprobs, hanging up, and asking for JSON."""
    plain = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    as_json = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    chat = {"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 24, "temperature": 0}
    requests = {
        "plain": ("/v1/completions", {**plain, "prompt": SHARED + "one"}),
        "streaming": ("/v1/completions", {**plain, "prompt": SHARED + "and then one two", "stream": True}),
        "sampling": ("/v1/completions", {**plain, "prompt": SHARED, "temperature": 0.8, "logprobs": 2}),
        "unshared": ("/v1/completions", {**plain, "prompt": "The capital of France is", "stream": True}),
        "hangs up": ("/v1/completions", {**plain, "prompt": SHARED + "two", "max_tokens": 80, "stream": True}, 3),
        "hangs up too": ("/v1/chat/completions", {**chat, **plain, "max_tokens": 80, "stream": True}, 6),
        "json schema": ("/v1/chat/completions", {**chat, "response_format": as_json}),
        "json object": ("/v1/chat/completions", {**chat, "response_format": {"type": "json_object"}}),
    }
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = {name: pool.submit(ask, port, *request) for name, request in requests.items()}
        return {name: future.result() for name, future in futures.items()}
