"""The throughput of a live CPU server, recorded with its packer and follower, against the same server unrecorded."""

import argparse
import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from tests.support.serving import SHARED, ask, recorded_server

WRAPPERS = {"recorded": (), "unrecorded": ("env", "VLLMTRACE_DIR=")}
CLIENTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    bodies = [
        {"prompt": SHARED + str(n), "max_tokens": 24, "temperature": 0, "ignore_eos": True} for n in range(CLIENTS)
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [recorded_server(folder / name, ["--vllm", options.release], [], it) for name, it in WRAPPERS.items()]
        ports = dict(zip(WRAPPERS, pool.map(stack.enter_context, servers), strict=True))
        seconds = dict.fromkeys(WRAPPERS, 0.0)
        for number in range(-2, options.rounds):  # the follower imports vLLM during the first two
            for name in list(ports)[:: 1 if number % 2 else -1]:
                began = time.monotonic()
                list(pool.map(lambda body, port=ports[name]: ask(port, "/v1/completions", body), bodies))
                seconds[name] += (time.monotonic() - began) * (number >= 0)
        tokens = options.rounds * sum(it["max_tokens"] for it in bodies)
        print(", ".join(f"{name}: {tokens / spent:.2f} tokens/s" for name, spent in seconds.items()))
        print(*(it for it in (folder / "recorded.log").read_text().splitlines() if "vllm-trace:" in it), sep="\n")


if __name__ == "__main__":
    main()
