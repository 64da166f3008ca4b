"""The encoder-cache connector, on the scheduler's side: record its answers, and give them again in a replay."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory

from vllm_trace.engine.features.base import Feature
from vllm_trace.engine.serde.freeze import class_name, freeze, opaque
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.link import Link, ours, subclass_with
from vllm_trace.engine.tap.answers import Question
from vllm_trace.traces import events as ev

_NOT_FOR_SCHEDULING = re.compile(r"^_|_stats$|_events$|shutdown$")


class EcConnector(Feature):
    @staticmethod
    def describe(core: Any) -> ev.Fields:
        connector = getattr(core.scheduler, "ec_connector", None)
        return {} if connector is None else {ev.EC_CONNECTOR: {"class": class_name(type(connector))}}

    def attach(self, core: Any, header: ev.Fields) -> None:
        connector = getattr(core.scheduler, "ec_connector", None)
        for name in _methods() if connector is not None else ():
            setattr(connector, name, self.recording(getattr(connector, name), functools.partial(_question, name)))

    def answer_event(self, question: Question, value: Any, arguments: tuple[Any, ...], before: Any) -> ev.Answer:
        frozen = opaque(value) if question.name.endswith("_meta") else freeze(value)
        return ev.Answer(question.name, question.request_id, {"value": None if value is None else frozen})

    @staticmethod
    def replacements(link: Link, header: ev.Fields) -> Iterable[tuple[Any, str, Any]]:
        def reply(name: str) -> Any:
            def answer(self: Any, *args: Any, **kwargs: Any) -> Any:
                fields = ours(link.ask)(*_question(name, (*args, *kwargs.values())))
                default = getattr(ECConnectorBase, name)
                return thaw(fields["value"]) if "value" in fields else default(self, *args, **kwargs)

            return answer

        def create_connector(config: Any, role: Any) -> Any:
            stand_in: Any = subclass_with(ECConnectorBase, {name: reply(name) for name in _methods()})
            return stand_in(config, role)

        return [(ECConnectorFactory, "create_connector", create_connector)] if ev.EC_CONNECTOR in header else []


def _methods() -> list[str]:
    members = vars(ECConnectorBase).items()
    return [name for name, it in members if inspect.isfunction(it) and not _NOT_FOR_SCHEDULING.search(name)]


def _question(method: str, args: tuple[Any, ...]) -> Question:
    return Question(f"{ev.EC_CONNECTOR}.{method}", getattr(args[0], "request_id", None) if args else None)
