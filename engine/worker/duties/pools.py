"""Load a model as the worker does, inside the memory pools that sleep mode keeps or discards by their tags."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from vllm_trace.engine.interface import Duty
from vllm_trace.engine.worker.duties import Report

WEIGHTS, RUNTIME = "weights_allocation_context", "runtime_allocation_context"


class Pools:
    def __init__(self, report: Report) -> None:
        self._report, self._offered, self._open = report, list[str](), list[str]()

    def load_model(self, runner: Any) -> None:
        self._offered = [it for it in (WEIGHTS, RUNTIME) if it in inspect.signature(runner.load_model).parameters]
        runner.load_model(**{name: self._pool(name) for name in self._offered})

    @contextlib.contextmanager
    def _pool(self, name: str) -> Iterator[None]:
        self._open.append(name)
        yield
        self._open.pop()

    def allocate(self, what: str, pool: str) -> None:
        if pool in self._offered and self._open[-1:] != [pool]:
            self._report(Duty.POOLS, pool, f"{what} is allocated outside the worker's {pool}")
