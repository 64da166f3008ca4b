"""What an engine did in a run, apart from failing, so that other code can be required to do as much.

A patch can make a failure go away by doing less: a pause that raises can't race with anything, and nor can a KV save
that is never started. No check breaks then. `shortfall` finds the first thing that the baseline did and the candidate
did not, and such a run is never `fixed`.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import LifeKey

OVERLAPS_BATCHES = "has several batches in flight"

_PAUSED, _RUNNING = "the scheduler is paused", "the scheduler is not paused"
_NO_REQUESTS = "no request is left"
_HELD_BACK = "nothing is scheduled until the next call"
_HELD_BACK_ONCE_ANSWERED = "nothing is scheduled between its answer and the next call"

_REQUIRED = {it.name: it for feature in FEATURES for it in feature.required_calls}


@dataclass
class CallResult:
    answered: bool = False
    error: str | None = None
    before: frozenset[str] = frozenset()
    """What was true of the engine when the call came."""
    after: frozenset[str] = frozenset()


@dataclass
class Behaviour:
    calls: dict[tuple[str, int], CallResult] = field(default_factory=dict)
    """Utility calls, by name and by how many of that name came before."""
    asked: frozenset[tuple[str, LifeKey]] = frozenset()
    not_asked: frozenset[tuple[str, LifeKey]] = frozenset()
    """Like `asked`, the required calls to the outside world that were due for a request and never made."""
    transfers: frozenset[tuple[str, LifeKey]] = frozenset()
    """The loads and saves that were started."""
    inputs: frozenset[str] = frozenset()
    """The kinds of input that it got: the names of calls, answers and a real connector, and words like `resumable`."""
    features: frozenset[str] = frozenset()
    """Each completes the sentence "The engine ..."."""
    endings: dict[LifeKey, tuple[str | None, int]] = field(default_factory=dict)
    """Each request's finish reason and number of tokens. Streaming sessions and aborted requests are left out."""
    checked_groups: int = 0
    """How many KV cache groups the shadow cache could follow."""
    output_fields: frozenset[str] = frozenset()
    """The names of the fields of this vLLM's outputs."""
    stays_busy: bool = False
    """At the end it asks for more steps, though no request or transfer is under way."""


class BehaviourObserver(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._behaviour = Behaviour(checked_groups=sum(it.positional for it in state.limits.groups))
        self._numbers: Counter[str] = Counter()
        self._unanswered: list[tuple[str, CallResult]] = []
        self._just_called: list[CallResult] = []
        self._just_answered: list[CallResult] = []
        self._holding_back: CallResult | None = None
        self._asked: set[tuple[str, LifeKey]] = set()
        self._scheduled: set[LifeKey] = set()
        self._transfers: set[tuple[str, LifeKey]] = set()
        self._features: set[str] = set()
        self._answers: set[str] = set()

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Answer):
            self._answers.add(event.name)
            if event.name == ev.COPIED:
                self._answers.update(self.state.probe.connector.settings)
            if event.name in _REQUIRED and (life := self.state.lives.latest.get(event.request_id or "")):
                self._asked.add((event.name, life.key))
        elif isinstance(event, ev.Call) and event.name in calls.SCHEDULING_CALLS:
            result = self._behaviour.calls[event.name, self._numbers[event.name]] = CallResult(before=self._facts())
            self._numbers[event.name] += 1
            self._unanswered.append((event.name, result))
            self._just_called.append(result)
            self._holding_back = None
        elif isinstance(event, ev.Reply):
            self._answered(event)

    def _answered(self, reply: ev.Reply) -> None:
        for place, (name, result) in enumerate(self._unanswered):
            if name == reply.name:
                del self._unanswered[place]
                result.answered, result.error = True, reply.message
                self._just_answered.append(result)
                return

    def on_rest(self, *, crashed: bool) -> None:
        """A call acts at once, or when the batches in flight have landed, which is when it is answered."""
        if crashed or not (self._just_called or self._just_answered):
            return
        facts = self._facts()
        for result in self._just_called:
            result.after |= facts
        if self._just_called and _PAUSED in facts:
            self._holding_back = self._just_called[-1]
            self._holding_back.after |= {_HELD_BACK}
        for result in self._just_answered:
            result.after |= facts - {_NO_REQUESTS}  # they may have ended by themselves in the meantime
            if result is self._holding_back:
                result.after |= {_HELD_BACK_ONCE_ANSWERED}
        self._just_called, self._just_answered = [], []

    def _facts(self) -> frozenset[str]:
        probe = self.state.probe
        facts = {
            _PAUSED: probe.paused,
            _RUNNING: not probe.paused,
            _NO_REQUESTS: not self.state.lives.open,
            "no request is running": not probe.queues()["running"],
            "the prefix cache is empty": not probe.has_cached_blocks,
        }
        return frozenset(fact for fact, is_true in facts.items() if is_true)

    def on_schedule(self, batch: Batch) -> None:
        if not batch.rows:
            return
        if self._holding_back is not None:
            self._holding_back.after -= {_HELD_BACK, _HELD_BACK_ONCE_ANSWERED}
        self._features.update(self._features_of(batch))

    def _features_of(self, batch: Batch) -> Iterator[str]:
        if len(batch.rows) > 1:
            yield "runs several requests in one batch"
        if sum(bool(it.rows) for it in self.state.batches.in_flight.values()) > 1:
            yield OVERLAPS_BATCHES
        if batch.event.draft_token_ids and any(batch.event.draft_token_ids):
            yield "schedules drafts"
        for request_id in batch.rows.keys() & {*batch.event.new_req_ids, *batch.event.resumed_req_ids}:
            row = batch.rows[request_id]
            life = row.track.life
            if row.start > 0 and life.key not in self._scheduled:
                yield "reuses cached KV"
            if not row.samples:
                yield "splits a prefill into chunks"
            update = life.submit.prompt_token_ids if life.turn else None
            if update and row.context.tokens[-len(update) :] == update:
                yield "gives a streaming update's tokens to the model"
            self._scheduled.add(life.key)

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.event.draft_token_ids and any(len(tokens) > 1 for tokens in event.token_ids):
            self._features.add("accepts drafts")

    def on_transfer_start(self, transfer: Transfer) -> None:
        self._transfers.add((transfer.direction, transfer.life.key))

    def behaviour(self) -> Behaviour:
        state, behaviour = self.state, self._behaviour
        lives = list(state.lives.latest.values())
        behaviour.asked, behaviour.transfers = frozenset(self._asked), frozenset(self._transfers)
        required = ((call, life) for call in _REQUIRED.values() for life in lives)
        due = ((call.name, life.key) for call, life in required if call.is_due(life, life.key in self._scheduled))
        behaviour.not_asked = frozenset(due) - behaviour.asked
        others = ["resumable" for it in lives if it.resumable] + ["frontend"] * bool(state.probe.frontend)
        others += ["data-parallel"] * state.probe.is_in_lockstep
        behaviour.inputs = frozenset([*self._answers, *self._numbers, *others])
        behaviour.features, behaviour.output_fields = frozenset(self._features), state.probe.output_fields
        compared = (it for it in lives if not it.resumable and it.finish_reason != "abort")
        behaviour.endings = {it.key: (it.finish_reason, it.delivered) for it in compared}
        is_at_rest = len(state.lives.open) == state.lives.num_idle and not state.transfers.pending
        behaviour.stays_busy = is_at_rest and not state.probe.pins and state.probe.has_work
        return behaviour


def shortfall(candidate: Behaviour, baseline: Behaviour, racing: Collection[str] | None, *, whole: bool) -> str | None:
    """The first thing that the baseline did and the candidate did not, in words.

    The candidate must start the baseline's transfers for the `racing` ids, or for all ids if that is None. Others may
    be needless now, as when a request finds its prefix in the local cache. `whole` is False if the baseline crashed.
    """
    if lost := next(_of_calls(candidate, baseline), None):
        return lost
    for name, (request_id, _) in sorted(baseline.asked & candidate.not_asked):
        return f"{_REQUIRED[name].if_missing} {request_id!r}, as it is in the baseline"
    for direction, (request_id, _) in sorted(baseline.transfers - candidate.transfers):
        if racing is None or request_id in racing:
            return f"the KV {direction} of {request_id!r} was never started, as it is in the baseline"
    if candidate.stays_busy and not (whole and baseline.stays_busy):
        return "the engine never goes idle"
    if candidate.checked_groups < baseline.checked_groups:
        return "the content checks can't follow this code's KV cache, as they do the baseline's"
    return None


def _of_calls(candidate: Behaviour, baseline: Behaviour) -> Iterator[str]:
    """A call that comes after the baseline's crash must work too, since nothing says that it may fail."""
    for (name, number), now in candidate.calls.items():
        then = baseline.calls.get((name, number))
        if now.error is not None and (then is None or then.error is None):
            yield f"the call {name} raises ({now.error})"
        elif not now.answered and then is not None and then.answered:
            yield f"the call {name} is never answered"
        elif then is not None and then.error is None and (lost := then.after - then.before - now.after):
            yield f"the call {name} has lost its effect: after it, in the baseline, {min(lost)}"


def lost_feature(candidate: Behaviour, baseline: Behaviour) -> str | None:
    """For healthy traffic only. Where a bug lies, a true fix may rightly end a request otherwise or miss the cache."""
    for feature in sorted(baseline.features - candidate.features):
        return f"the baseline {feature}, and this code never does"
    for key, (reason, tokens) in baseline.endings.items():
        if (now := candidate.endings.get(key)) != (reason, tokens):
            instead = f"with {now[0]!r} after {now[1]}" if now else "otherwise"
            return f"request {key[0]!r} ends with {reason!r} after {tokens} tokens in the baseline, and here {instead}"
    return None
