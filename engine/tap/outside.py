"""Record the answers of the outside world: the KV connector, grammars and the reasoning parser."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm_trace.engine.serde.freeze import freeze, opaque
from vllm_trace.engine.tap.connector import FIRST_METHODS, connector_question
from vllm_trace.engine.tap.crash import message_of
from vllm_trace.engine.tap.edits import REPORTS, edits_since, reports_in, snapshot
from vllm_trace.engine.tap.log import Log
from vllm_trace.traces import events
from vllm_trace.traces.events import Answer, Fields

GRAMMAR_QUESTIONS = ("accept_tokens", "validate_tokens", "is_terminated", "rollback")
POOL_EFFECTS = (
    "touch",
    "free_blocks",
    "unpin_blocks",
    "deprioritize_blocks",
    "evict_blocks",
    "get_new_blocks",
)
_PINS = {"touch": 1, "get_new_blocks": 1, "free_blocks": -1, "unpin_blocks": -1}
_NONE_IS_LEFT_OUT = {f"connector.{name}" for name in FIRST_METHODS}


def grammar_args(args: tuple[Any, ...]) -> list[Any]:
    """The tokens in question, or how many to roll back."""
    return [args[-1] if isinstance(args[-1], int) else list(args[-1])] if args else []


def raised(error: BaseException) -> Fields:
    return {"raised": {"type": type(error).__name__, "message": message_of(error)}}


class OutsideTap:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._effects: list[Any] | None = None
        """Set while the outside world has the word; what it does to the block pool is collected here."""
        self.pins: Counter[int] = Counter()
        """The references that the connector holds on blocks."""
        self.transfers: dict[tuple[str, str | None], list[Answer]] = {}
        """By the report that will end each, the answers that began it. A checkpoint inherits them."""
        self._lookup: Answer | None = None
        self.connector_methods: list[str] = []
        """Those whose answers are recorded."""

    def _ask(self, method: Callable[..., Any], question: Callable[[tuple[Any, ...]], Any]) -> Any:
        log = self._log

        def asked(*args: Any, **kwargs: Any) -> Any:
            if self._effects is not None or not log.inside:
                return method(*args, **kwargs)
            subject = args[0] if args else next(iter(kwargs.values()), None)
            about = log.attempt(question, (*args, *kwargs.values()))
            before = log.attempt(snapshot, subject)
            effects: list[Any] = []
            self._effects = effects
            try:
                value = method(*args, **kwargs)
            except Exception as error:
                log.emit(lambda it: Answer(about[0], about[1], raised(it)), error)
                raise
            finally:
                self._effects = None
            if answer := log.attempt(_answer, about, value, effects, before, subject):
                log.attempt(self.note, answer)
                log.emit(lambda: answer)
            return value

        return asked

    def note(self, answer: Answer) -> None:
        value, request_id = answer.fields.get("value"), answer.request_id
        if answer.name == events.LOOKUP:
            self._lookup = answer if value and value[1] else None
        elif answer.name == events.ALLOCATED and self._lookup and self._lookup.request_id == request_id:
            self.transfers["finished_recving", request_id], self._lookup = [self._lookup, answer], None
        elif answer.name == events.REQUEST_FINISHED and value and value[0]:
            self.transfers["finished_sending", request_id] = [answer]
        elif answer.name == events.CONNECTOR_OUTPUT:
            self.note_reports(answer.fields.get("edits", {}))

    def note_reports(self, reports: Fields) -> None:
        for name in REPORTS:
            for request_id in reports.get(name) or ():
                self.transfers.pop((name, request_id), None)

    def tap_ranks(self, aggregator: Any) -> None:
        """The scheduler gets a report only once all ranks have made it. A hang may be the one that never did."""
        merge = aggregator.aggregate

        def note_ranks(outputs: Any) -> None:
            for rank, output in enumerate(outputs):
                report = getattr(output, "kv_connector_output", None)
                if sets := {name: ids for name, ids in reports_in(report).items() if ids}:
                    self._log.emit(events.Note, events.RANK_REPORT, None, {"rank": rank, **sets})

        def aggregate(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            self._log.attempt(note_ranks, outputs)
            return merge(outputs, *args, **kwargs)

        aggregator.aggregate = aggregate

    def tap_connector(self, connector: Any, pool: Any, methods: list[str]) -> None:
        self.connector_methods = methods
        for name in methods:
            if callable(getattr(connector, name, None)):
                question = _bind(connector_question, name)
                setattr(connector, name, self._ask(getattr(connector, name), question))
        for name in POOL_EFFECTS:
            if hasattr(pool, name):
                setattr(pool, name, self._pool_effect(name, getattr(pool, name)))

    def _pool_effect(self, name: str, method: Callable[..., Any]) -> Any:
        def effect(*args: Any, **kwargs: Any) -> Any:
            effects = self._effects
            if effects is None or not args or not self._log.inside:
                return method(*args, **kwargs)
            blocks = args[0] if isinstance(args[0], int | list | set) else list(args[0])
            ids = blocks if isinstance(blocks, int) else [getattr(it, "block_id", it) for it in blocks]
            flags = [it for it in (*args[1:], *kwargs.values()) if isinstance(it, bool)]
            effects.append([name, ids, *flags])
            result = method(blocks, *args[1:], **kwargs)
            if name in _PINS:
                self._log.attempt(self._count_pins, result if isinstance(blocks, int) else blocks, _PINS[name])
            return result

        return effect

    def _count_pins(self, blocks: Any, change: int) -> None:
        for block in blocks:
            self.pins[block.block_id] += change
            if not self.pins[block.block_id] or block.is_null:
                del self.pins[block.block_id]

    def tap_grammar(self, request_id: str, structured: Any) -> None:
        """Compilation runs on another thread, so the step at which a grammar is ready is an input."""
        check = structured._check_grammar_completion
        log = self._log

        def ready(grammar: Any) -> None:
            for name in GRAMMAR_QUESTIONS:
                question = _bind(_grammar_question, (name, request_id))
                setattr(grammar, name, self._ask(getattr(grammar, name), question))

        def checked() -> Any:
            if not isinstance(structured._grammar, Future) or not log.inside:
                return check()
            try:
                done = check()
            except Exception as error:
                log.emit(Answer, events.GRAMMAR_READY, request_id, raised(error))
                raise
            grammar: Any = structured._grammar
            failed = isinstance(grammar, Exception)
            log.emit(Answer, events.GRAMMAR_READY, request_id, raised(grammar) if failed else {"value": done})
            if done and not failed:
                log.attempt(ready, grammar)
            return done

        if isinstance(structured._grammar, Future):
            structured._check_grammar_completion = checked
        elif structured._grammar is not None and not isinstance(structured._grammar, Exception):
            ready(structured._grammar)

    def tap_reasoner(self, manager: Any) -> None:
        """Older releases share one parser between requests; newer ones build one for each."""
        if getattr(manager, "reasoner", None) is not None:
            manager.reasoner = _Reasoner(manager.reasoner, self)
        elif (build := getattr(manager, "reasoner_cls", None)) is not None:
            manager.reasoner_cls = lambda *args, **kwargs: _Reasoner(build(*args, **kwargs), self)

    def tap_method(self, owner: Any, method: str, name: str) -> None:
        with contextlib.suppress(AttributeError):
            setattr(owner, method, self._ask(getattr(owner, method), lambda args: (name, None, [])))

    def tap_attribute(self, owner: Any, attribute: str, name: str) -> None:
        """Record the value whenever the engine reads it."""
        inherited = getattr(type(owner), attribute, None)

        def read() -> Any:
            return inherited.__get__(owner) if isinstance(inherited, property) else vars(owner)[attribute]

        read_through(owner, attribute, self._ask(read, lambda args: (name, None, [])))


def read_through(owner: Any, attribute: str, read: Callable[[], Any]) -> None:
    """Have `read` give one object's attribute from now on. The object's class keeps its name."""

    def write(instance: Any, value: Any) -> None:
        vars(instance)[attribute] = value

    cls = type(owner)
    members = {attribute: property(lambda instance: read(), write), "__module__": cls.__module__}
    owner.__class__ = type(cls.__name__, (cls,), members)


class _Reasoner:
    """Passes everything on to the parser, and records what comes back."""

    def __init__(self, parser: Any, tap: OutsideTap) -> None:
        self._parser, self._tap = parser, tap

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._parser, name)
        question = (f"reasoner.{name}", None, ())
        if callable(member):
            return self._tap._ask(member, lambda args: question)
        return self._tap._ask(lambda: member, lambda args: question)()


def _bind(function: Callable[[Any, tuple[Any, ...]], Any], first: Any) -> Callable[[tuple[Any, ...]], Any]:
    return lambda args: function(first, args)


def _grammar_question(about: tuple[str, str], args: tuple[Any, ...]) -> tuple[str, str, list[Any]]:
    return f"grammar.{about[0]}", about[1], grammar_args(args)


def _answer(about: Any, value: Any, effects: list[Any], before: Fields, subject: Any) -> Answer:
    name, request_id, args = about
    fields: Fields = {"args": args} if args else {}
    if name.endswith(("_meta", "_metadata")):
        fields["value"] = None if value is None else opaque(value)
    elif name in (events.LOOKUP, events.REQUEST_FINISHED):
        fields["value"] = freeze(list(value))
    elif value is not None or (name.startswith("connector.") and name not in _NONE_IS_LEFT_OUT):
        fields["value"] = freeze(value)
    if edits := edits_since(before, subject):
        fields["edits"] = edits
    if effects:
        fields["effects"] = effects
    return Answer(name, request_id, fields)
