"""Replay the clients of a recording through vLLM's output processor, and check their streams as a scenario's.

A client is replayed when the frontend's notes say that all its choices have ended. Its outputs are the recorded ones,
as far as the frontend had taken them.
"""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_trace.engine.frontend import records as r
from vllm_trace.engine.interface import StandInFailed
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.books import RAISES_NOTHING, Books
from vllm_trace.replayer.features.frontend.streams import Stream
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import sampling_fields
from vllm_trace.traces.scenario.schema import Send
from vllm_trace.traces.summary import dig

_REPLAYED = Rule("warning", "The recorded clients are replayed")
_MOST_ENDED = 4096
"""So many requests that have ended in the core may wait for the frontend's note."""
_CHECKED = ("stop", "include_stop_str_in_output", "min_tokens", "detokenize", "stream_interval")


@dataclass
class _Choice:
    submit: ev.Submit
    outputs: list[tuple[int, list[int], str | None, Any]] = field(default_factory=list)
    """Each with its place among all outputs, its tokens, its finish reason and its stop reason."""
    note: ev.Fields | None = None


class RecordedClients(Observer):
    def __init__(self, state: RunState, tokenizer: str | None, *, is_exact: bool) -> None:
        """On the recorded code, each text must come out as recorded. `tokenizer` is the path of a tokenizer.json."""
        super().__init__(state)
        self._file, self._is_exact = tokenizer, is_exact
        self._choices: dict[str, _Choice] = {}
        self._ended = OrderedDict[str, None]()
        self._places = itertools.count()
        self._events: Iterator[ev.Stamped] = iter(())
        self.replayed = 0
        self.unexplained: str | None = None
        """Why the run can't be called clean: our own failure, or an exception that only the recorded frontend had."""

    def watching(self, events: Iterable[ev.Stamped]) -> Iterator[ev.Stamped]:
        self._events = map(self._look_at, events)
        return self._events

    def on_end(self) -> None:
        """A guided run stops reading where it parts from the recording."""
        for _ in self._events if self._file and not self._is_exact else ():
            pass

    def _look_at(self, stamped: ev.Stamped) -> ev.Stamped:
        event = stamped.event
        if isinstance(event, ev.Note):
            if event.name == ev.CLIENT_ENDED and event.request_id in self._choices:
                self._on_an_end(self._choices[event.request_id], event.fields)
            elif event.name == ev.CLIENT_ENDED and event.fields.get("characters") and not (self._file or self.replayed):
                self._give_up("the model's tokenizer is not here. Name it with --tokenizer")
            elif event.name == ev.FRONTEND_RAISED and event.fields:
                self._on_an_exception(event.fields)
        elif self._file:
            self._follow(event)
        return stamped

    def _follow(self, event: ev.Event) -> None:
        if isinstance(event, ev.Output):
            place, extras = next(self._places), event.fields.get("requests", {})
            for request_id, tokens, reason in zip(event.req_ids, event.token_ids, event.finish_reasons, strict=False):
                if (choice := self._choices.get(request_id)) is not None:
                    choice.outputs.append((place, tokens, reason, reason and dig(extras, request_id, "stop_reason")))
                    if reason is not None:
                        self._retire(request_id)
        elif isinstance(event, ev.Abort):
            for request_id in self._choices.keys() & event.req_ids:
                self._retire(request_id)
        elif isinstance(event, ev.Submit):
            is_special = (
                event.fields.get("resumable") or ev.INHERITED in event.fields or "pooling_params" in event.fields
            )
            if self._choices.pop(event.request_id, None) is None and event.prompt_token_ids and not is_special:
                self._choices[event.request_id] = _Choice(event)

    def _retire(self, request_id: str) -> None:
        self._ended[request_id] = None
        if len(self._ended) > _MOST_ENDED:
            self._choices.pop(self._ended.popitem(last=False)[0], None)

    def _on_an_end(self, choice: _Choice, note: ev.Fields) -> None:
        choice.note, parent = note, note.get("parent")
        count = min(note.get("n", 1), len(self._choices) + 1)
        ids = [choice.submit.request_id] if parent is None else [f"{it}_{parent}" for it in range(count)]
        if all(it in self._choices and self._choices[it].note for it in ids):
            self._replay(list(map(self._choices.pop, ids)), parent)

    def _on_an_exception(self, raised: ev.Fields) -> None:
        """It may have come from any output that was under way."""
        waiting, self._choices = self._choices, {}
        for choice in waiting.values():
            self._replay([choice], None)
        where = (raised.get("traceback") or [{}])[-1].get("function", "an unknown place")
        if self._is_exact and not any(it.rule == RAISES_NOTHING.words for it in self.state.findings):
            what = f"{raised.get('type')} in {where} ({str(raised.get('message'))[:200]})"
            self.unexplained = f"The recorded frontend raised {what}, and no part that was replayed raises it."

    def _give_up(self, why: str) -> None:
        self._file, self._choices = None, {}
        self.state.report(_REPLAYED, None, f"the text that the clients got is not checked: {why}")

    def _replay(self, choices: list[_Choice], parent: str | None) -> None:
        try:
            if self._file:
                _Client(self.state, self._file, choices, parent).replay(is_exact=self._is_exact)
                self.replayed += 1
        except _AnotherText as error:
            self._give_up(str(error))
        except (StandInFailed, Exception) as error:
            why = (
                error.obstacle.clause if isinstance(error, StandInFailed) else f"{type(error).__name__}: {error}"[:300]
            )
            self._file, self._choices = None, {}
            self.unexplained = f"The recorded clients could not be replayed: {why}."


class _AnotherText(Exception):
    """The recorded code gives another text than it did, so the tokenizer is not the server's."""


class _Client:
    def __init__(self, state: RunState, file: str, choices: list[_Choice], parent: str | None) -> None:
        from vllm_trace.engine.frontend import recorded  # it takes long to import, and few runs need it

        self._choices, tokenizer, submit = choices, recorded.load_tokenizer(file), choices[0].submit
        interval = state.probe.setting("stream_interval") or 1
        self._real = recorded.RecordedClient(tokenizer, [it.submit for it in choices], parent, interval)
        params = sampling_fields(submit)
        sampling = {name: params[name] for name in _CHECKED if params.get(name) is not None}
        sampling |= {"n": len(choices), "output_kind": str(dig(params, "output_kind", "name")).lower()}
        send = Send(
            "", "submit", submit.fields["external_req_id"], tuple(submit.prompt_token_ids or ()), sampling=sampling
        )
        self._decode = functools.partial(_added_text, tokenizer, params.get("skip_special_tokens", True))
        self._held = _HeldFindings(state)
        self._stream = Stream(self._held, send, self._decode)
        self._stream.is_predictable &= params.get("spaces_between_special_tokens", True)
        self._books = Books(self._held, [self._stream])
        for own, choice in zip(self._stream.choices, choices, strict=True):
            own.request_id = choice.submit.request_id

    def replay(self, *, is_exact: bool) -> None:
        stream, is_alive = self._stream, self._hear(self._real.start())
        outputs = [(it[0], number, it[1:]) for number, choice in enumerate(self._choices) for it in choice.outputs]
        for _, number, output in sorted(outputs, key=lambda it: it[:2]):
            own, note = stream.choices[number], self._choices[number].note or {"how": ev.FINISHED}
            has_left = note["how"] != ev.FINISHED and len(own.answer.tokens) >= note["tokens"]
            if is_alive and not (has_left or own.request_id in self._real.notes):
                stream.take(own, taken := r.Taken(own.request_id or "", *output))
                is_alive = self._hear(self._real.take(taken))
                if is_alive:
                    stream.judge()
        if is_alive and any(it.note and it.note["how"] != ev.FINISHED for it in self._choices):
            stream.has_left, is_alive = True, self._hear(self._real.leave())
        if is_alive:
            self._books.check_the_aborts(stream)
        for it in self._choices if is_exact and is_alive else ():
            made = self._real.notes.get(it.submit.request_id, {})
            if it.note and any(made.get(key) != it.note[key] for key in ("tokens", "characters", "crc32")):
                raise _AnotherText(
                    f"that of {it.submit.request_id!r} comes out otherwise. Is it the model's tokenizer?"
                )
        # The rules decode token by token, which gives another text with a few tokenizers.
        answers = [it.answer for it in stream.choices]
        if not is_alive or all(self._decode(it.tokens).startswith(it.text) for it in answers):
            self._held.release()

    def _hear(self, news: list[r.News]) -> bool:
        """Returns False if the frontend has raised."""
        for it in news:
            if isinstance(it, r.Read):
                self._stream.read(it)
            elif isinstance(it, r.Aborted):
                self._books.aborted.update(it.request_ids)
            elif isinstance(it, r.Threw):
                self._books.on_an_exception(it)
                return False
        return True


class _HeldFindings(RunState):
    """Findings count only once the replay of their client is known to be sound."""

    def __init__(self, state: RunState) -> None:
        self._state, self.probe, self.limits = state, state.probe, state.limits
        self._held: list[tuple[Rule, str | None, str]] = []

    def report(self, rule: Rule, request: str | None, message: str, **more: Any) -> None:
        if rule.kind != "warning":
            self._held.append((rule, request, message))

    def release(self) -> None:
        for it in self._held:
            self._state.report(*it)


def _added_text(tokenizer: Any, skips_special_tokens: bool, tokens: list[int]) -> str:
    """What they add to a text. Alone, the first may lose its leading space."""
    before, length = _lead(tokenizer)
    return str(tokenizer.backend_tokenizer.decode([*before, *tokens], skips_special_tokens))[length:]


@functools.lru_cache(2)
def _lead(tokenizer: Any) -> tuple[list[int], int]:
    tokens = tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids
    return tokens, len(tokenizer.backend_tokenizer.decode(tokens))
