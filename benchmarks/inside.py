"""Run one half of a benchmark inside an engine, and get its result."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_trace.engine.process.launch import replay_environment
from vllm_trace.engine.process.package_copy import package_copy
from vllm_trace.engine.provision.releases import parse_release, provision


@contextlib.contextmanager
def inside(release: str, script: str) -> Iterator[Callable[..., Any]]:
    """What is yielded takes the name of one of the script's functions, and its arguments."""
    installed = provision(parse_release(release), print)
    with package_copy() as folder:
        environment = replay_environment(folder, installed.source, installed)

        def call(*arguments: object) -> Any:
            command = [installed.python, Path(__file__).with_name(script), *arguments]
            done = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, check=True)
            return json.loads(done.stdout.splitlines()[-1])

        yield call


def print_row(*cells: object, is_header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * is_header, flush=True)
