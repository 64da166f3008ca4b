"""Say why a scenario asks something of data-parallel ranks that can't be run, or needs them and has one engine."""

from collections import Counter
from collections.abc import Iterator

from vllm_trace.traces import calls
from vllm_trace.traces.scenario import schema as s

MOST_RANKS = 8
_GOING_ON = (calls.RESUME, "wake_up")


def problems(scenario: s.Scenario) -> Iterator[str]:
    """Take only the first."""
    count, actions = scenario.engine.get(s.RANKS, 1), scenario.actions()
    if type(count) is not int or not 1 <= count <= MOST_RANKS:
        yield f"{s.RANKS} must be a whole number from 1 to {MOST_RANKS}, not {count!r}"
    named = [rank for it in actions if (rank := getattr(it, "rank", None)) is not None]
    held = [queue for it in actions if isinstance(it, s.Hold) for queue in it.queues]
    if count == 1:
        words = ["`offline`"] * scenario.offline + ["`rank`"] * bool(named)
        words += ["`collective`" for it in actions if isinstance(it, s.Collective)]
        words += [f"the queue {it!r}" for it in held if it not in s.QUEUES]
        yield from (f"{it} is for data-parallel ranks. Set {s.RANKS} under [engine]" for it in words)
        return
    for rank in (it for it in named if it >= count):
        yield f"there is no rank {rank}. With {s.RANKS} = {count}, they are numbered from 0 to {count - 1}"
    if scenario.offline and (named or held):
        yield "offline ranks all get the same requests at the same time. Drop `rank` and `hold`, or `offline`"
    if s.READS in held:
        yield f"the queue {s.READS!r} is the frontend's. Ranks have {', '.join(s.QUEUES_OF_RANKS)}"
    yield from (f"several ranks are not run with {it}. Drop one of the two" for it in _not_run(scenario))
    for request_id, uses in Counter(it.id for it in scenario.sends() if it.do == "submit").items():
        if uses > 1:
            yield f"{request_id!r} is submitted twice, and the load balancer knows a request by its id. Rename one"
    is_paused = False
    for line in actions:
        if isinstance(line, s.Utility):
            is_paused = line.method in calls.PAUSING_CALLS or (is_paused and line.method not in _GOING_ON)
        elif isinstance(line, s.Collective) and not is_paused:
            yield "a `collective` would hang any ranks that step. Call pause_scheduler or sleep before it"


def _not_run(scenario: s.Scenario) -> Iterator[str]:
    actions = scenario.actions()
    if scenario.frontend:
        yield "`frontend`"
    if scenario.needs_connector or any(isinstance(it, s.KvDone) for it in actions):
        yield "a KV connector"
    if any(isinstance(it, s.Load) for it in actions):
        yield "`load`"
    if any(isinstance(it, s.Utility) and it.method == calls.DUMMY_BATCH for it in actions):
        yield f"a call of {calls.DUMMY_BATCH}, since they run their own"
