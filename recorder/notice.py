"""Speak to the operator from inside a server, whatever state its standard error is in."""

import contextlib
import sys


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"vllm-trace: {message}", file=sys.stderr, flush=True)
