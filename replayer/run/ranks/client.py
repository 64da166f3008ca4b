"""Play a scenario on data-parallel ranks, as the client of vLLM's load balancer. Each rank has a driver of its own."""

import functools
import itertools
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from vllm_trace.engine.interface import WEIGHT_UPDATE, Halt, Moment, StandInFailed
from vllm_trace.engine.ranks.balancer import Message, WeightUpdate
from vllm_trace.engine.ranks.deployment import Deployment
from vllm_trace.engine.ranks.rank import Rank
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.standins.blame import is_a_lack_of_ours, where_in_vllm
from vllm_trace.replayer.checks.stall import PATIENCE
from vllm_trace.replayer.drivers.scripted import EXPECTED, ScriptedDriver
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.run.ranks.checks import (
    HAS_A_COORDINATOR,
    NOTHING_RAISED,
    SECONDS_TO_PUBLISH,
    SECONDS_TO_REPEAT,
    Balancing,
    Lockstep,
)
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import lengths

_CALLED = Rule("warning", "Each call of the script is made")
_GOING_ON = (calls.RESUME, calls.PAUSE, "pause_generation")
"""A pause that lets its requests finish sets them going too."""
_SECONDS_A_STEP = 0.01


class RankDriver(ScriptedDriver):
    def __init__(self, state: RunState, scenario: s.Scenario, engine: RunningEngine) -> None:
        super().__init__(state, scenario, engine.submit_for)
        assert engine.rank is not None
        self.engine, self.rank = engine, engine.rank
        self.inbox = deque[Message]()
        """What the client has sent, and has not arrived."""
        self.arrives_in_the_step = self._has_new_input = False
        self.outputs = Counter[tuple[str, int, bool]]()
        """Each by its request, its number of tokens and whether it ends."""

    def send(self, message: Message, line: s.Send | None) -> None:
        if isinstance(message, ev.Submit) and line is not None:
            self._on_their_way[message.fields["arrival_time"]] = line
        self.inbox.append(message)

    def has(self, request_id: str) -> bool:
        return request_id in self.state.lives.open or any(it.id == request_id for it in self._on_their_way.values())

    def grant_a_turn(self, *, ready: bool) -> None:
        self._ready, self.rank.turns_granted, self._has_new_input = ready, 1, False

    @property
    def has_reported(self) -> bool:
        """Its counts of requests are those that it had at the end of its last step."""
        return not (self._has_new_input or self.inbox) and (self.rank.is_idle or self.rank.wants_a_turn)

    def deliver(self) -> None:
        """As its input thread does, which puts an abort in both queues."""
        while self.inbox:
            self._has_new_input = True
            if isinstance(message := self.inbox.popleft(), WeightUpdate):
                self.rank.update_weights(message.call_id)
                continue
            if isinstance(message, ev.Abort):
                self.engine.deliver(message._replace(via=ev.ABORTS))
            self.engine.deliver(message)

    def arrivals(self, moment: Moment) -> list[ev.Action]:
        if self.arrives_in_the_step and moment != "launch":
            self.arrives_in_the_step = False
            self.deliver()
        return []

    def after_event(self, step: int, event: ev.Event) -> None:
        super().after_event(step, event)
        if isinstance(event, ev.Output):
            ends = (it is not None for it in event.finish_reasons)
            self.outputs.update(zip(event.req_ids, map(len, event.token_ids), ends, strict=True))


class Client:
    """It skips what no real client would send just then, and awaits each call before it makes the next."""

    def __init__(self, scenario: s.Scenario, sides: Sequence[RankDriver], has_ended: Callable[[], bool]) -> None:
        """`has_ended` says whether a rank has crashed, or could not be run any further."""
        self._scenario, self._sides, self._has_ended = scenario, sides, has_ended
        self._states = [it.state for it in sides]
        ranks: list[Rank] = [it.rank for it in sides]
        self._deployment, self._lockstep = Deployment(ranks, self._on_a_message), Lockstep(ranks, self._states)
        self._balancing = None if scenario.offline else Balancing(self._deployment, self._states)
        for rank in ranks:
            rank.on_a_dummy_batch = functools.partial(self._lockstep.check_a_dummy_batch, rank.number)
        self._arrival_times = itertools.count(1.0)
        self._line: s.Send | None = None
        self._went_to: list[int] = []
        """The ranks to which the client has just sent something."""
        self._takes_updates: set[str] = set()
        self._calls = deque[s.Utility | s.Collective]()
        self._turns = 0
        waits = sum(it.times for it in scenario.script if isinstance(it, s.Step))
        waits += sum(getattr(it, key) for key in s.options_of(s.Turns) for it in scenario.sends())
        self._patience = 2 * ranks[0].sync_interval + PATIENCE
        self._most_turns = waits + 20 * sum(lengths(scenario)) + 2 * self._patience * (len(scenario.actions()) + 1)

    def close(self) -> None:
        self._deployment.close()

    def play(self) -> Iterator[None]:
        """Yields whenever everything waits. Raises `Halt` if the ranks can't go on."""
        self._settle()
        for line in (*self._scenario.script, s.Drain()):
            match line:
                case s.Step():
                    yield from self._step(line)
                case s.Drain():
                    yield from self._drain()
                case s.Expect():
                    self._expect(line)
                case s.Load():
                    raise AssertionError("the reader refuses a workload for several ranks")
                case _:
                    self._send(line)
                    self._settle()
                    yield

    def _on_a_message(self, rank: int, message: Message) -> None:
        self._went_to.append(rank)
        self._sides[rank].send(message, self._line)

    def _send(self, line: s.Arriving) -> None:
        client, balancing = self._deployment.client, self._balancing
        home = next((it.rank.number for it in self._sides if it.has(getattr(line, "id", ""))), None)
        self._went_to = []
        if balancing and not (isinstance(line, s.Send) and line.do == "submit"):
            balancing.on_other_traffic()
        match line:
            case s.Send() if line.do == "submit" or (home is not None and line.id in self._takes_updates):
                self._takes_updates.discard(line.id)
                if line.resumable or line.do == "update":
                    self._takes_updates.add(line.id)
                submit, self._line = self._sides[0].engine.submit_for(line, next(self._arrival_times)), line
                pinned = {} if line.rank is None else {"data_parallel_rank": line.rank}
                client.add(submit._replace(fields=submit.fields | pinned))
            case s.Cancel():
                self._takes_updates.discard(line.id)
                client.abort(line.id)
            case s.Utility() | s.Collective():
                self._calls.append(line)
                return
            case s.Hold():
                ranks = range(len(self._sides)) if line.rank is None else [line.rank]
                self._deployment.held = {(queue, rank) for queue in line.queues for rank in (*ranks, None)}
                return
            case s.Wait():
                self._guarded(functools.partial(self._deployment.wait, line.seconds))
                if (
                    balancing
                    and line.seconds
                    and not self._deployment.held
                    and all(it.has_reported for it in self._sides)
                ):
                    balancing.on_fresh_counts()
                return
            case _:
                return
        if balancing and self._deployment.balancer:
            self._guarded(self._deployment.balancer.settle)
            if isinstance(line, s.Send) and line.do == "submit":
                balancing.on_a_new_request(line.id, self._went_to, line.rank)
            elif home is not None:
                balancing.on_a_later_message(getattr(line, "do", "abort"), line.id, self._went_to, home)

    def _make_the_next_call(self) -> None:
        """Two are left out, since they would hang any deployment."""
        line, probes = self._calls.popleft(), [it.probe for it in self._states]
        if isinstance(line, s.Collective) and not all(it.paused for it in probes):
            self._states[0].report(_CALLED, None, "a collective was left out, since the pause before it had failed")
        elif isinstance(line, s.Collective):
            self._deployment.client.call("collective_rpc", [WEIGHT_UPDATE])
        elif line.method in _GOING_ON and any(it.asleep for it in probes):
            self._states[0].report(_CALLED, None, f"{line.method} was left out, since the ranks were asleep")
        else:
            self._deployment.client.call(line.method, line.args)

    def _guarded(self, run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:
            if is_a_lack_of_ours(error) or "Client" in type(getattr(error, "obj", None)).__name__:
                place = traceback.extract_tb(error.__traceback__)[-1].name
                raise StandInFailed(f"{place} met {type(error).__name__}: {error}") from error
            form = f"{type(error).__name__} in {where_in_vllm(error)}"
            self._states[0].report(NOTHING_RAISED.broken_as(form), None, f"one raises {form}: {error}"[:300])
            raise Halt from error

    def _settle(self) -> None:
        deployment = self._deployment
        while True:
            self._guarded(deployment.settle)
            if self._has_ended() or not self._lockstep.check_the_collectives():
                raise Halt
            for rank in deployment.misaddressed:
                self._states[rank].report(HAS_A_COORDINATOR, None, "it writes to one, which ends its output thread")
                raise Halt
            due = [it for it in self._sides if it.inbox and not (self._is_held(it) or it.arrives_in_the_step)]
            for side in due:
                side.deliver()
            if self._calls and not deployment.client.is_calling:
                self._make_the_next_call()
            elif not due:
                return

    def _is_held(self, side: RankDriver) -> bool:
        return (s.REQUESTS, side.rank.number) in self._deployment.held

    def _step(self, line: s.Step) -> Iterator[None]:
        sides = self._sides if line.rank is None else [self._sides[line.rank]]
        for side in sides if line.during else ():
            side.arrives_in_the_step = not self._is_held(side)
        for arriving in line.during:
            self._send(arriving)
        for _ in range(line.times):
            has_stepped = self._take_turns(sides, ready=line.ready)
            yield
            if not has_stepped:
                return

    def _take_turns(self, sides: Sequence[RankDriver], *, ready: bool = False) -> bool:
        """Each of these ranks that wants to step does, in order. Returns whether any did."""
        if self._balancing:
            self._balancing.on_other_traffic()
        stepping = [it for it in sides if it.rank.wants_a_turn]
        for side in stepping:
            side.grant_a_turn(ready=ready)
            self._settle()
            side.rank.turns_granted = 0
        for side in self._sides:
            side.arrives_in_the_step = False
        self._turns += bool(stepping)
        if self._turns > self._most_turns:
            raise CannotJudge(f"the ranks are still busy after {self._turns:,} turns, though no check broke")
        self._guarded(functools.partial(self._deployment.wait, _SECONDS_A_STEP))
        self._settle()
        return bool(stepping)

    def _drain(self) -> Iterator[None]:
        self._deployment.held = set()
        self._settle()
        for state in self._states:
            state.quiet_turns = 0
        while any(it.rank.wants_a_turn for it in self._sides):
            self._take_turns(self._sides)
            self._abort_overdue_requests()
            yield
            if any(it.has_long_stalled() for it in self._sides):
                raise Halt
            quiet = min((it.state.quiet_turns for it in self._sides if not it.rank.is_idle), default=0)
            if quiet > self._patience:
                self._lockstep.check_an_endless_wave(quiet)
                return
        if self._lockstep.report_who_waits():
            raise Halt
        if self._balancing:
            self._guarded(functools.partial(self._deployment.wait, SECONDS_TO_PUBLISH))
            self._balancing.check_what_is_published()
            self._guarded(functools.partial(self._deployment.wait, SECONDS_TO_REPEAT))
            self._balancing.on_quiet(sum((it.outputs for it in self._sides), Counter()), self._takes_updates)

    def _abort_overdue_requests(self) -> None:
        for side in self._sides:
            overdue, side.model.overdue = side.model.overdue, set()
            for request_id in sorted(it.request_id for it in overdue if not it.ended):
                self._send(s.Cancel(request_id))
                self._settle()

    def _expect(self, line: s.Expect) -> None:
        for request_id, side in itertools.product(line.finished, self._sides):
            if side.has(request_id):
                side.state.report(EXPECTED, request_id, f"it is still {side.state.progress_of(request_id) or 'queued'}")
