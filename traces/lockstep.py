"""Put the recordings of data-parallel ranks side by side, turn by turn. This needs no engine.

In a wave, every rank's loop goes round once for each forward pass. It notes the wave and the number of that turn.
"""

import bisect
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps
from vllm_trace.traces.ranks import ranks_of

_BEFORE, _AFTER = 8, 16
_Key = tuple[int, int]
_LAST: _Key = (2**62, 0)


@dataclass
class RankTurn:
    has_stepped: bool = False
    step: int | None = None
    """The rank's own, if it launched a batch. One that has stepped without ran a dummy batch, unless it was asleep."""
    requests: list[str] = field(default_factory=list)
    tokens: int = 0
    before: list[str] = field(default_factory=list)
    """What had reached the rank since its last turn."""


@dataclass
class Turn:
    wave: int | None
    """None for what the recordings have after their last whole turn."""
    turn: int | None
    ranks: list[RankTurn | None]


def side_by_side(trace: Trace, step: int | None = None) -> list[Turn]:
    """The turns around a step of this stream, or else the last ones."""
    if ev.DP_TURN not in trace.header.get("records", ()) or not trace.header.get("data_parallel"):
        raise InputError(f"{trace.path} has no record of data-parallel ranks that step together.")
    try:
        ranks = [Steps(it) for it in ranks_of(trace)]
    except CannotJudge as error:
        raise InputError(str(error)) from error
    own = Steps(trace)
    if step is not None and not own.first <= step <= max(own.last, 1):
        raise InputError(f"{trace.path} has steps {own.first} to {own.last}, and no step {step}.")
    around = _LAST if step is None else _key_at(own, step)
    columns = [_around(it, around) for it in ranks]
    keys = sorted({key for it in columns for key in it})
    place = bisect.bisect_left(keys, around)
    start = max(min(place - _BEFORE, len(keys) - _BEFORE - _AFTER), 0)
    shown = keys[start : start + _BEFORE + _AFTER]
    turns = [Turn(*key, [it.get(key) for it in columns]) for key in shown]
    return [Turn(None, None, it.ranks) if it.wave == _LAST[0] else it for it in turns]


def _key_at(steps: Steps, step: int) -> _Key:
    """Of the first turn that ends once so many steps have been made."""
    return next(_turns(steps, step), (_LAST,))[0]


def _around(steps: Steps, key: _Key) -> dict[_Key, RankTurn]:
    """A step takes at least one turn, so those before the key begin no more steps back than they are."""
    step = bisect.bisect_left(range(steps.last + 1), key, lo=steps.first - 1, key=lambda it: _key_at(steps, it))
    earlier, later = deque[tuple[_Key, RankTurn]](maxlen=_BEFORE + _AFTER), list[tuple[_Key, RankTurn]]()
    for it in _turns(steps, max(step - _BEFORE - _AFTER - 2, 0)):
        (earlier if it[0] < key else later).append(it)
        if len(later) == _BEFORE + _AFTER:
            break
    return dict([*earlier, *later])


def _turns(steps: Steps, first: int) -> Iterator[tuple[_Key, RankTurn]]:
    turn = RankTurn()
    for step, _, event in steps.between(first, _LAST[0]):
        match event:
            case ev.Note(ev.DP_TURN, _, {"value": [int(wave), int(number)]}):
                yield (wave, number), turn
                turn = RankTurn()
            case ev.Schedule() if event.req_ids:
                turn.step, turn.requests, turn.tokens = step, event.req_ids, sum(event.num_scheduled_tokens)
            case ev.Turn():
                turn.has_stepped = True
            case _ if words := _in_words(event):
                turn.before.append(words)
    if turn != RankTurn():
        yield _LAST, turn


def _in_words(event: ev.Event) -> str | None:
    match event:
        case ev.Submit():
            return f"submit {event.request_id}"
        case ev.Abort(via=ev.QUEUE):
            return f"abort {' '.join(event.req_ids)}"
        case ev.Call() if event.name not in calls.CHORES:
            return event.name
        case ev.Note(ev.START_DP_WAVE):
            return "START_DP_WAVE"
        case ev.Note("utility", _, {"method": str(method)}):
            return method
        case ev.Crash():
            return f"raises {event.name}"
    return None
