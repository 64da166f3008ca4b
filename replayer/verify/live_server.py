"""For the self-test, record a real `vllm serve` on the CPU, with a tiny random model and a few clients on loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm_trace.traces.errors import CannotJudge

_HOST, _MODEL = "127.0.0.1", "model"
_PATIENCE_SECONDS = 600
_WORDS = [f"w{number}" for number in range(256)]
_FILES: dict[str, Any] = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": 128,
        "vocab_size": len(_WORDS),
        "torch_dtype": "float32",
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {it: number for number, it in enumerate(_WORDS)}, "unk_token": "w0"},
    },
}
_FLAGS = ("--load-format=dummy", "--max-num-seqs=4", "--block-size=16", "--num-gpu-blocks-override=64")
_PROMPT = " ".join(_WORDS[10:30])
_REQUESTS = (
    {"prompt": _PROMPT, "temperature": 0},
    {"prompt": f"{_PROMPT} w7", "temperature": 0, "stream": True},
    {"prompt": "w1 w2 w3", "temperature": 0.8, "logprobs": 2},
)


def record_a_server(record: Sequence[str], folder: Path, abandoned: threading.Event) -> Path:
    """`record` is `trace record --vllm ENGINE`. Returns the trace, or raises `CannotJudge` with the server's error."""
    (folder / _MODEL).mkdir()
    for name, content in _FILES.items():
        (folder / _MODEL / name).write_text(json.dumps(content))
    with socket.socket() as unused:
        unused.bind((_HOST, 0))
        port = unused.getsockname()[1]
    trace, log = folder / "served", folder / "server.log"
    serve = ["vllm", "serve", _MODEL, f"--host={_HOST}", f"--port={port}", *_FLAGS]
    # As in a replay, the user's own switches must not change the result.
    environment = {name: it for name, it in os.environ.items() if not name.startswith("VLLM_")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*record, "--no-follow", "-o", trace, "--", *serve],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
    try:
        _wait_until_up(process, port, abandoned)
        with ThreadPoolExecutor(len(_REQUESTS)) as clients:
            list(clients.map(lambda request: _complete(port, request), _REQUESTS))
        process.terminate()
        process.wait(_PATIENCE_SECONDS)
    except (OSError, http.client.HTTPException, subprocess.TimeoutExpired) as error:
        raise CannotJudge(f"`vllm serve` on the CPU: {error}. {_first_error(log)}".strip()) from error
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return trace


def _wait_until_up(process: "subprocess.Popen[bytes]", port: int, abandoned: threading.Event) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None:
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(_HOST, port, 5)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        if abandoned.wait(0.25) or time.monotonic() > deadline:
            raise TimeoutError("it did not come up")
    raise ChildProcessError(f"it ended with status {process.returncode}")


def _complete(port: int, request: dict[str, Any]) -> None:
    body = json.dumps({"model": _MODEL, "max_tokens": 8, "ignore_eos": True, **request})
    with contextlib.closing(http.client.HTTPConnection(_HOST, port, _PATIENCE_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read().decode(errors="replace")
    if response.status != 200 or '"length"' not in answer:
        raise http.client.HTTPException(f"a completion got status {response.status} and {answer[:200]!r}")


def _first_error(log: Path) -> str:
    """The first error in the server's log. Later ones only say that a process has gone."""
    found = re.search(r"(\w+(Error|Exception)|error): .*", log.read_text(errors="replace"))
    return found[0][:400] if found else ""
