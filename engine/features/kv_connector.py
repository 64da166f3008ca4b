"""The KV connector, on the scheduler's side: record its answers, and stand in for it in a replay.

What the engine can ask a connector is read from this release's own base classes. An answer holds the return value,
the `edits` that the connector made to the request or report that it was given, and its `effects` on the block pool.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import vllm.config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from vllm_trace.engine.features.base import Feature
from vllm_trace.engine.serde.edits import REPORTS, apply_edits, edits_since, reports_in, snapshot
from vllm_trace.engine.serde.freeze import Opaque, class_name, freeze, opaque
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.standins.link import Link, ours, subclass_with
from vllm_trace.engine.tap.answers import Question, wrap
from vllm_trace.engine.tap.log import Log
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import recorded_connector

_FIRST_METHODS = (
    *("get_num_new_matched_tokens", "update_state_after_alloc", "request_finished", "request_finished_all_groups"),
    *("register_finished_partial_tail", "build_connector_meta", "update_connector_output", "on_new_request"),
    *("may_load_async", "get_loaded_kv_cache_group_ids", "has_pending_block_frees", "has_pending_push_work"),
    "reset_cache",
)
"""All that was recorded in a trace whose header lists no methods. An answer of None from these has no `value`."""
_NOT_FOR_SCHEDULING = re.compile(r"^_|_stats$|_events$|_metrics$|handshake|^shutdown$|^role$")
_POOL_EFFECTS = ("touch", "free_blocks", "unpin_blocks", "deprioritize_blocks", "evict_blocks", "get_new_blocks")
_PINS = {"touch": 1, "get_new_blocks": 1, "free_blocks": -1, "unpin_blocks": -1}
_TELLS_COPIES = "tells_copies"
_NEUTRAL: dict[str, Any] = {
    "get_num_new_matched_tokens": (0, False),
    "request_finished": (False, None),
    "request_finished_all_groups": (False, None),
    "build_connector_meta": Opaque({"$": "opaque", "class": "vllm_trace:NoMetadata"}),
}


class KvConnector(Feature):
    def __init__(self, log: Log, pins: Counter[int]) -> None:
        super().__init__(log, pins)
        self._effects: list[Any] = []
        self._lookup: ev.Answer | None = None
        self._transfers: dict[tuple[str, str | None], list[ev.Answer]] = {}
        """By the report that will end each transfer, the answers that began it."""

    @staticmethod
    def describe(core: Any) -> ev.Fields:
        if (connector := core.scheduler.connector) is None:
            return {"connector": None}
        traits = {}
        for name in _traits():
            try:
                traits[name] = freeze(getattr(connector, name))
            except Exception:  # it may exist only on the workers' side
                continue
        facts = {"class": class_name(type(connector)), "traits": traits, "methods": _methods()}
        if config := recorded_connector.for_a_header(vars(core.vllm_config.kv_transfer_config)):
            facts["config"] = config
        has_both_sides = getattr(getattr(core.model_executor, "link", None), "connector", None)
        return {"connector": facts | ({_TELLS_COPIES: True} if has_both_sides else {})}

    def attach(self, core: Any, header: ev.Fields) -> None:
        wrap(getattr(core.model_executor, "kv_output_aggregator", None), "aggregate", self._aggregate)
        if (connector := core.scheduler.connector) is None:
            return
        for name in _recorded_methods(header):
            if callable(method := getattr(connector, name, None)):
                setattr(connector, name, self.recording(method, functools.partial(_question, name)))
        for name in _POOL_EFFECTS:
            wrap(core.scheduler.kv_cache_manager.block_pool, name, self._pool_effect, name)
        wrap(core.scheduler, "update_from_output", self._update_from_output)

    def before_answer(self, arguments: tuple[Any, ...]) -> Any:
        self._effects = []
        return snapshot(arguments[0]) if arguments else None

    def answer_event(self, question: Question, value: Any, arguments: tuple[Any, ...], before: Any) -> ev.Answer:
        name, request_id, args = question
        fields: ev.Fields = {"args": args} if args else {}
        if name.endswith(("_meta", "_metadata")):
            fields["value"] = None if value is None else opaque(value)
        elif name in (ev.LOOKUP, ev.REQUEST_FINISHED):
            fields["value"] = freeze(list(value))
        elif value is not None or name.removeprefix("connector.") not in _FIRST_METHODS:
            fields["value"] = freeze(value)
        if before and (edits := edits_since(before, arguments[0])):
            fields["edits"] = edits
        if self._effects:
            fields["effects"] = self._effects
        self._note_transfer(answer := ev.Answer(name, request_id, fields))
        return answer

    def _pool_effect(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.log.is_answering or not args or not self.log.inside:
            return method(*args, **kwargs)
        blocks = args[0] if isinstance(args[0], int | list | set) else list(args[0])
        ids = blocks if isinstance(blocks, int) else [getattr(it, "block_id", it) for it in blocks]
        flags = [it for it in (*args[1:], *kwargs.values()) if isinstance(it, bool)]
        self._effects.append([name, ids, *flags])
        result = method(blocks, *args[1:], **kwargs)
        if name in _PINS:
            self.log.attempt(self._count_pins, result if isinstance(blocks, int) else blocks, _PINS[name])
        return result

    def _count_pins(self, blocks: Any, change: int) -> None:
        for block in blocks:
            self.pins[block.block_id] += change
            if not self.pins[block.block_id] or block.is_null:
                del self.pins[block.block_id]

    def _aggregate(self, method: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.log.attempt(self._note_ranks, outputs)
        return method(outputs, *args, **kwargs)

    def _note_ranks(self, outputs: Any) -> None:
        """The scheduler gets a report only once all ranks have made it. A hang may be the one rank that never did."""
        for rank, output in enumerate(outputs):
            report = getattr(output, "kv_connector_output", None)
            if sets := {name: ids for name, ids in reports_in(report).items() if ids}:
                self.log.emit(ev.Note, ev.RANK_REPORT, None, {"rank": rank, **sets})

    def _update_from_output(self, method: Callable[..., Any], scheduler_output: Any, model_output: Any) -> Any:
        if self._transfers:
            self.log.attempt(lambda: self._end_transfers(reports_in(model_output.kv_connector_output)))
        return method(scheduler_output, model_output)

    def _note_transfer(self, answer: ev.Answer) -> None:
        value, request_id = answer.fields.get("value"), answer.request_id
        if answer.name == ev.LOOKUP:
            self._lookup = answer if value and value[1] else None
        elif answer.name == ev.ALLOCATED and self._lookup and self._lookup.request_id == request_id:
            self._transfers["finished_recving", request_id], self._lookup = [self._lookup, answer], None
        elif answer.name == ev.REQUEST_FINISHED and value and value[0]:
            self._transfers["finished_sending", request_id] = [answer]
        elif answer.name == ev.CONNECTOR_OUTPUT:
            self._end_transfers(answer.fields.get("edits", {}))

    def _end_transfers(self, reports: ev.Fields) -> None:
        for name in REPORTS:
            for request_id in reports.get(name) or ():
                self._transfers.pop((name, request_id), None)

    def pending_answers(self, request_id: str) -> Iterator[ev.Answer]:
        for answer in (it for report in REPORTS for it in self._transfers.get((report, request_id), ())):
            yield answer._replace(fields={key: answer.fields[key] for key in answer.fields.keys() & ("args", "value")})

    def resume(self, core: Any, pending: Sequence[ev.Answer]) -> None:
        for answer in pending:
            self._note_transfer(answer)

    @staticmethod
    def adapt_arguments(arguments: ev.Fields) -> None:
        if "kv_transfer_config" in arguments:
            given = {"kv_role": "kv_both", "kv_connector": _registered_name(), **arguments["kv_transfer_config"]}
            arguments.setdefault("disable_hybrid_kv_cache_manager", False)
            arguments["kv_transfer_config"] = vllm.config.KVTransferConfig(**{"engine_id": "scenario", **given})

    @staticmethod
    def replacements(link: Link, header: ev.Fields) -> Iterable[tuple[Any, str, Any]]:
        create_a_real_one = KVConnectorFactory.create_connector

        def create_connector(config: Any, role: Any, kv_cache_config: Any) -> Any:
            if link.reruns_the_connector:
                from vllm_trace.engine.connectors.rerun import scheduler_side

                return scheduler_side(config, role, kv_cache_config, link, header)
            if link.machine is not None:
                return create_a_real_one(config, role, kv_cache_config)
            connector = StandInConnector(config, role, kv_cache_config)
            connector.connect(link, (header.get("connector") or {}).get("traits", {}))
            return connector

        _registered_name()  # a recording of a scenario names the stand-in in its config
        return [(KVConnectorFactory, "create_connector", create_connector)]

    @staticmethod
    def start_worker(config: Any, kv_cache_config: Any, link: Link, header: ev.Fields) -> ev.Fields:
        """Live servers import this module, and have no use for `engine/connectors/`."""
        if link.machine is not None and not link.reruns_the_connector:
            from vllm_trace.engine.connectors.workers import Workers

            link.connector = workers = Workers(config, kv_cache_config, link)
            return workers.answers()
        return {}

    @staticmethod
    def stand_in(core: Any, link: Link, header: ev.Fields) -> None:
        if link.connector is None and (header.get("connector") or {}).get(_TELLS_COPIES):
            from vllm_trace.engine.connectors.recorded import RecordedCopies

            link.connector = RecordedCopies(link)


class StandInConnector(KVConnectorBase_V1, SupportsHMA):
    """It moves no data, and answers what the driver tells it to."""

    _is_replying = False

    def connect(self, link: Link, traits: ev.Fields) -> None:
        """A trait that the recording lacks is left to vLLM's base class. Only a prefiller has to deliver its KV."""
        self._link = link
        is_a_prefiller = self._kv_transfer_config.kv_role == "kv_producer"
        values = {"requires_kv_delivery": is_a_prefiller, **thaw(traits)}
        members = {name: values[name] for name in _traits() if name in values}
        members |= {name: functools.partialmethod(StandInConnector.reply, name) for name in _methods()}
        self.__class__ = subclass_with(type(self), members)

    def reply(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method that isn't recorded is vLLM's own default, which may forward to one that is."""
        if self._is_replying or self._link.tap is None or method not in self._in_the_trace:
            return self._default(method, args, kwargs)
        self._is_replying = True
        try:
            return self._recorded(method, args, kwargs)
        finally:
            self._is_replying = False

    @functools.cached_property
    def _in_the_trace(self) -> list[str]:
        assert self._link.tap is not None
        return _recorded_methods(self._link.tap.header)

    def _default(self, method: str, args: tuple[Any, ...], kwargs: ev.Fields) -> Any:
        if method in _NEUTRAL:
            return _NEUTRAL[method]
        return getattr(super(), method)(*args, **kwargs)

    @ours
    def _recorded(self, method: str, args: tuple[Any, ...], kwargs: ev.Fields) -> Any:
        arguments = (*args, *kwargs.values())
        question = _question(method, arguments)
        fields = self._link.ask(*question)
        for effect in fields.get("effects", ()):
            self._affect_pool(*effect)
        if "edits" in fields:
            apply_edits(arguments[0], fields["edits"])
        if "value" not in fields:
            return self._default(method, args, kwargs)
        value = thaw(fields["value"])
        return tuple(value) if question.name in (ev.LOOKUP, ev.REQUEST_FINISHED) else value

    def _affect_pool(self, name: str, ids: Any, *flags: bool) -> None:
        if name not in _POOL_EFFECTS:
            raise ValueError(f"{name!r} is nothing that a connector does to the block pool")
        pool = self._link.core.scheduler.kv_cache_manager.block_pool
        if name == "get_new_blocks":
            pool.get_new_blocks(ids)
        else:
            blocks = [pool.blocks[block_id] for block_id in ids]
            extra = [lambda block: None] if name == "unpin_blocks" else flags
            getattr(pool, name)(set(ids) if name == "evict_blocks" else blocks, *extra)


StandInConnector.__abstractmethods__ = frozenset()


@functools.cache
def _registered_name() -> str:
    KVConnectorFactory.register_connector(StandInConnector.__name__, __name__, StandInConnector.__name__)
    return str(StandInConnector.__name__)


@functools.cache
def _members() -> dict[str, Any]:
    classes = reversed((*KVConnectorBase_V1.__mro__, *SupportsHMA.__mro__))
    members = {name: member for cls in classes for name, member in vars(cls).items()}
    return {name: member for name, member in members.items() if not _NOT_FOR_SCHEDULING.search(name)}


def _methods() -> list[str]:
    """An answer is recorded whenever the engine calls one of these. The workers' side is never called."""
    return [name for name, it in _members().items() if inspect.isfunction(it) or isinstance(it, classmethod)]


def _traits() -> list[str]:
    """The properties, which are recorded once, at start-up."""
    return [name for name, it in _members().items() if isinstance(it, property)]


def _recorded_methods(header: ev.Fields) -> list[str]:
    """Those of this release's methods whose answers the trace with this header holds."""
    listed = (header.get("connector") or {}).get("methods", _FIRST_METHODS)
    return [name for name in _methods() if name in listed]


def _question(method: str, args: tuple[Any, ...]) -> Question:
    name = f"connector.{method.removesuffix('_all_groups')}"
    request_id = getattr(args[0], "request_id", None) if args else None
    if name == ev.LOOKUP:
        return Question(name, request_id, [args[1]])
    if name == ev.ALLOCATED:
        blocks = [list(group) for group in args[1].get_block_ids()] if args[2] else []
        return Question(name, request_id, [blocks, args[2]])
    if name == ev.REQUEST_FINISHED:
        groups = args[1] if method.endswith("_all_groups") else [args[1]]
        return Question(name, request_id, [[list(group) for group in groups]])
    return Question(name, request_id)
