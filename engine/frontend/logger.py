"""A statistics logger that passes on what vLLM's own loggers are given."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from vllm_trace.engine.frontend.records import Logged, News
from vllm_trace.engine.standins.link import ours


class Logger(StatLoggerBase):
    def __init__(self, tell: Callable[[News], None]) -> None:
        self._tell = tell

    def log_engine_initialized(self) -> None:
        """There is nothing to set up."""

    @ours
    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        if (stats := iteration_stats) is not None:
            finished = [(str(it.finish_reason), it.num_prompt_tokens) for it in stats.finished_requests]
            self._tell(Logged(list(_counts(vars(stats), "")), stats.num_generation_tokens, finished))


def _counts(value: Any, name: str) -> Iterator[tuple[str, int]]:
    if dataclasses.is_dataclass(value):
        value = {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    if isinstance(value, dict):
        for key, it in value.items():
            yield from _counts(it, str(key))
    elif isinstance(value, list):
        for it in value:
            yield from _counts(it, name)
    elif type(value) is int:
        yield name, value
