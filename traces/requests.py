"""Follow each request through a trace's events: its tokens, streaming turns and end, and whether it prefills.

An id can be used again, so a request is a *life*: an id and how often that id had been used before.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_trace.traces.events import INHERITED, INHERITED_IDLE, Fields, Output, Schedule, Submit

LifeKey = tuple[str, int]


def sampling_fields(submit: Submit) -> Fields:
    """The SamplingParams fields that differ from their defaults."""
    return dict((submit.fields.get("sampling_params") or {}).get("fields", {}))


def transfer_params(submit: Submit) -> Fields | None:
    """Its `kv_transfer_params`, if it has any."""
    extra = sampling_fields(submit).get("extra_args")
    return params if isinstance(extra, dict) and isinstance(params := extra.get("kv_transfer_params"), dict) else None


def stop_tokens_of(submit: Submit) -> list[int]:
    params = sampling_fields(submit)
    eos = params.get("_eos_token_id")
    return ([] if eos is None else [eos]) + list(params.get("stop_token_ids") or ())


def stop_strings_of(submit: Submit) -> list[str]:
    stops = sampling_fields(submit).get("stop")
    return [it for it in stops if isinstance(it, str) and it] if isinstance(stops, list) else []


def reads_the_cache(submit: Submit) -> bool:
    """Whether all of its prompt may come from the prefix cache. Prompt logprobs have to be computed."""
    params = sampling_fields(submit)
    return not params.get("skip_reading_prefix_cache") and "prompt_logprobs" not in params


def max_tokens_of(submit: Submit) -> int | None:
    return None if submit.fields.get("pooling_params") else submit.fields.get("max_tokens")


@dataclass(eq=False, slots=True)
class Life:
    key: LifeKey
    submit: Submit
    """The submit or streaming update that is being answered."""
    prompt: list[int]
    resumable: bool
    output: list[int] = field(default_factory=list)
    delivered: int = 0
    finish_reason: str | None = None
    """Set once the request is over."""
    turn: int = 0
    """How many turns of a streaming session have stopped."""
    before_turn: int = 0
    """How many tokens had been delivered when this turn began."""
    idle: bool = False
    """A session that waits for its next update."""
    last_reason: str | None = None
    updates: deque[Submit] = field(default_factory=deque)
    stop_tokens: Collection[int] = ()
    """Those of `submit`."""
    may_repeat: bool = False
    """It asks to be ended if its output repeats."""

    @property
    def request_id(self) -> str:
        return self.key[0]

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None

    def forget_tokens(self) -> None:
        """Drop the tokens, to keep a long run's memory flat."""
        self.prompt, self.output = [], []
        self.submit = self.submit._replace(prompt_token_ids=None, fields={})


class Delivery(NamedTuple):
    """One request's part of an Output, with how the request stood when it came."""

    life: Life
    token_ids: list[int]
    finish_reason: str | None
    submit: Submit
    turn: int
    offset: int
    """How many tokens this turn had delivered before."""
    late: bool
    """The request was already over, or waiting for input."""


class Lives:
    def __init__(self) -> None:
        self.latest: dict[str, Life] = {}
        self.open: dict[str, Life] = {}
        self.num_idle = 0

    def submit(self, event: Submit) -> tuple[str, Life]:
        """Returns what the action was (`submit`, `update`, `close` or `duplicate`) and for whom."""
        life = self.open.get(event.request_id)
        if life is None:
            return "submit", self._begin(event)
        if not life.resumable:
            return "duplicate", life
        life.updates.append(event)
        if life.idle:
            self._next_turn(life)
        return ("update" if event.fields.get("resumable") else "close"), life

    def resume(self) -> None:
        """Forget the open requests after a gap. The checkpoint that follows submits its own anew."""
        self.open.clear()
        self.num_idle = 0

    def end(self, request_id: str, reason: str) -> Life | None:
        life = self.open.pop(request_id, None)
        if life is not None:
            self._set_idle(life, False)
            life.finish_reason = reason
        return life

    def output(self, event: Output) -> list[Delivery]:
        """Apply an EngineCoreOutputs. Rows for ids that were never submitted are left out."""
        deliveries = []
        rows: Any = zip(event.req_ids, event.token_ids, event.finish_reasons, strict=False)
        for request_id, tokens, reason in rows:
            life = self.latest.get(request_id)
            if life is None:
                continue
            late = life.idle or life.finish_reason is not None
            offset = life.delivered - life.before_turn
            deliveries.append(Delivery(life, tokens, reason, life.submit, life.turn, offset, late))
            life.output += tokens
            life.delivered += len(tokens)
            if reason is None or life.ended:
                continue
            if not life.resumable or reason in ("abort", "error"):
                self.end(request_id, reason)
            elif not life.idle:
                # An update that is refused stops with no token, and starts no turn of its own.
                life.turn += bool(tokens)
                life.last_reason = reason
                self._next_turn(life)
        return deliveries

    def _begin(self, event: Submit) -> Life:
        before = self.latest.get(event.request_id)
        key = (event.request_id, before.key[1] + 1 if before else 0)
        life = Life(key, event, list(event.prompt_token_ids or ()), bool(event.fields.get("resumable")))
        life.stop_tokens, life.may_repeat = stop_tokens_of(event), "repetition_detection" in sampling_fields(event)
        self.latest[event.request_id] = self.open[event.request_id] = life
        self._set_idle(life, bool(event.fields.get(INHERITED_IDLE)))
        if event.fields.get("abort_immediately"):
            self.end(event.request_id, "abort")
        return life

    def _next_turn(self, life: Life) -> None:
        life.before_turn = life.delivered
        self._set_idle(life, not life.updates)
        if life.updates:
            update = life.updates.popleft()
            if update.fields.get("resumable"):
                life.submit, life.stop_tokens = update, stop_tokens_of(update)
            else:
                self.end(life.request_id, life.last_reason or "stop")

    def _set_idle(self, life: Life, idle: bool) -> None:
        self.num_idle += idle - life.idle
        life.idle = idle


@dataclass(slots=True)
class _Lengths:
    life: Life
    prompt_length: int
    prefill_end: int
    update_lengths: list[int] = field(default_factory=list)

    def num_tokens(self) -> int:
        """A streaming update replaces the last token of the turn before it."""
        updates = sum(length - 1 for length in self.update_lengths[: self.life.turn])
        return self.prompt_length + self.life.delivered + updates


class Prefills:
    """Tells prefill from decode in a SchedulerOutput. A preempted request prefills its own output again."""

    def __init__(self) -> None:
        self._requests: dict[str, _Lengths] = {}

    def submit(self, event: Submit, what: str, life: Life) -> None:
        """`what` and `life` are what `Lives.submit` returned for the event."""
        length = len(event.prompt_token_ids or ())
        if what == "submit":
            earlier_output = event.fields.get(INHERITED) or 0
            self._requests[event.request_id] = _Lengths(life, length, length - earlier_output)
        elif what == "update":
            self._requests[event.request_id].update_lengths.append(length)

    def in_batch(self, event: Schedule) -> set[str]:
        """The ids that prefill in this step. All others in it decode."""
        for request_id in (*event.new_req_ids, *event.resumed_req_ids):
            if admitted := self._requests.get(request_id):
                admitted.prefill_end = admitted.num_tokens()
        prefilling = set()
        for row, request_id in enumerate(event.req_ids):
            request = self._requests.get(request_id)
            drafts = len(event.draft_token_ids[row]) if event.draft_token_ids else 0
            is_chunk = event.num_scheduled_tokens[row] - drafts > 1
            is_last_token = request and not drafts and event.num_computed_tokens[row] < request.prefill_end
            if is_chunk or is_last_token:
                prefilling.add(request_id)
        return prefilling
