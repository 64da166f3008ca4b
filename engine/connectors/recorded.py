"""The copies of a real connector, as answers in a trace. The replay of such a trace repeats them."""

from collections.abc import Callable
from typing import Any

from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.traces.events import COPIED, Answer, Fields


@ours
def tell(link: Link, fields: Fields) -> None:
    assert link.tap is not None
    link.tap.log.emit(Answer, COPIED, None, fields)


class RecordedCopies:
    def __init__(self, link: Link) -> None:
        self._link = link

    def as_sent(self, batch: int, scheduler_output: Any) -> None:
        """The connector's reports are in the recorded model outputs, so nothing reads its metadata."""

    def step(self, sent: Any, output: Callable[[], Any]) -> Any:
        tell(self._link, ours(self._link.ask)(COPIED))
        return output()
