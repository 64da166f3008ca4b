"""Play a scenario on a prefiller and a decoder, as the router in front of them would.

In pull mode a request goes to the prefiller for one token, and then to the decoder with the `kv_transfer_params` of
the prefiller's answer. In push mode it goes to both at once. Each engine has a `ScriptedDriver` of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import Move
from vllm_trace.replayer.checks.connectors.conditions import Conditions
from vllm_trace.replayer.checks.connectors.hand_over import Leases, check_that_transfers_ended
from vllm_trace.replayer.drivers.scripted import EXPECTED, ScriptedDriver, SubmitFor
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.replayer.state.transfers import Transfer
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario import connectors
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.connectors import clients_id, id_on
from vllm_trace.traces.scenario.edits import lengths
from vllm_trace.traces.scenario.schema import DECODER, PREFILLER

if TYPE_CHECKING:
    from vllm_trace.engine.connectors.outside.machine import Cluster

Moves = Iterator[tuple[str, Move]]
_PARAMS = "kv_transfer_params"
_TURNS_A_TIMEOUT = 4000
"""More than a drain takes to let the clock run past the longest one."""
_QUIET_TURNS = 3
"""After so many, an engine with a transfer pending is taken to wait for the other engine or the clock."""


class SideDriver(ScriptedDriver):
    def __init__(self, state: RunState, scenario: s.Scenario, submit_for: SubmitFor) -> None:
        super().__init__(state, scenario, submit_for)
        self.ended: list[tuple[str, str, Any]] = []
        """Since the router last looked: each request's id, its finish reason and its frozen `kv_transfer_params`."""

    def after_event(self, step: int, event: ev.Event) -> None:
        super().after_event(step, event)
        if isinstance(event, ev.Output):
            for request_id, reason in zip(event.req_ids, event.finish_reasons, strict=True):
                if reason is not None:
                    params = event.fields.get("requests", {}).get(request_id, {}).get(_PARAMS)
                    self.ended.append((clients_id(request_id), reason, params))

    def is_open(self, request_id: str) -> bool:
        return request_id in self.state.lives.open or any(it.id == request_id for it in self._on_their_way.values())


class Router:
    def __init__(
        self,
        scenario: s.Scenario,
        sides: Mapping[str, SideDriver],
        cluster: "Cluster",
        conditions: Conditions,
        thaw: Callable[[Any], Any],
    ) -> None:
        self._scenario, self._cluster, self._conditions, self._thaw = scenario, cluster, conditions, thaw
        self._sides = dict(sides)
        self.living = {name: sides[name] for name in (PREFILLER, DECODER)}
        self._pushes = conditions.pushes
        self._leases = Leases(sides[PREFILLER].state, sides[DECODER].state, conditions)
        waits = sum(it.times for it in scenario.script if isinstance(it, s.Step))
        self._most_turns = waits + 20 * sum(lengths(scenario)) + _TURNS_A_TIMEOUT * len(scenario.actions())
        self._routed: dict[str, s.Send] = {}
        """The requests that the router has taken, and that have not been given up."""
        self._handed_over: list[s.Send] = []
        self._to_abort: list[str] = []
        self._conversations: list[tuple[tuple[int, ...], Any]] = []
        """The tokens whose KV the decoder keeps for a next turn, each with the params that tell the prefiller so."""

    def moves(self) -> Moves:
        for line in self._scenario.script:
            match line:
                case s.Step():
                    yield from self._step(line)
                case s.Drain():
                    yield from self._drain()
                case s.Expect():
                    self._expect(line)
                case s.Load():
                    raise AssertionError("the reader refuses a workload for two engines")
                case _:
                    for engine, routed in self._route(line):
                        yield from self._play(engine, routed)
        yield from self._drain()

    def _play(self, engine: str, line: s.Line) -> Moves:
        if (side := self.living.get(engine)) is not None:
            yield from ((engine, move) for move in side.play(line))
            self._hear_from(engine)

    def _route(self, line: s.Arriving) -> list[tuple[str, s.Arriving]]:
        """What each engine gets of a line. Those about the network and the clock take effect here and now."""
        engines = [on] if (on := getattr(line, "on", None)) else list(self.living)
        if isinstance(line, s.Fail | s.Kill | s.Utility) or getattr(line, "notifications", s.PROMPT) != s.PROMPT:
            self._conditions.upset()
        match line:
            case s.Send(on=None):
                return self._take(line)
            case s.Send():
                return [(it, replace(line, id=id_on(it, line.id))) for it in engines]
            case s.Cancel():
                if DECODER in engines:
                    self._routed.pop(line.id, None)
                named = [(it, s.Cancel(id_on(it, line.id))) for it in engines]
                return [(it, cancel) for it, cancel in named if self._sides[it].is_open(cancel.id)]
            case s.Land() | s.Fail():
                act = self._cluster.land if isinstance(line, s.Land) else self._cluster.fail
                act([line.copies] if line.copies else s.DIRECTIONS)
            case s.Wait():
                self._cluster.wait(line.seconds)
            case s.Network():
                self._cluster.set_notifications(line.notifications)
            case s.Kill():
                self._kill(line.engine)
        return [] if isinstance(line, s.BetweenEngines) else [(it, line) for it in engines]

    def _take(self, send: s.Send) -> list[tuple[str, s.Arriving]]:
        if len(self.living) < len(self._sides):
            return []  # the client gets the router's error
        self._routed[send.id], own_id = send, id_on(PREFILLER, send.id)
        self._conditions.routed.add(send.id)
        params = {**self._earlier_turn(send), "do_remote_decode": True, "do_remote_prefill": False}
        if kept := params.get("remote_num_tokens"):
            self._conditions.kept_for[send.id] = kept
        params |= {"transfer_id": send.id} if self._pushes else {}
        sampling = {key: it for key, it in (send.sampling or {}).items() if key not in ("min_tokens", "max_tokens")}
        prefill = _with_params(replace(send, id=own_id, max_tokens=1, sampling=sampling), params)
        if not self._pushes:
            return [(PREFILLER, prefill)]
        port = next(it.port for it in self._cluster.machines if it.name == PREFILLER)
        address = {"remote_engine_id": PREFILLER, "remote_host": connectors.HOST, "remote_port": port}
        address["tp_size"] = connectors.workers(self._scenario)[PREFILLER]
        params = {
            **params,
            **address,
            "remote_request_id": own_id,
            "do_remote_decode": False,
            "do_remote_prefill": True,
        }
        return [(PREFILLER, prefill), (DECODER, _with_params(send, params))]

    def _earlier_turn(self, send: s.Send) -> dict[str, Any]:
        """A request that repeats an earlier one's prompt and answer is the next turn of that conversation."""
        for turn in reversed(self._conversations) if _is_only_tokens(send) else ():
            if send.prompt[: len(turn[0])] == turn[0]:
                self._conversations.remove(turn)
                return dict(turn[1])
        return {}

    def _hear_from(self, engine: str) -> None:
        side = self._sides[engine]
        ended, side.ended = side.ended, []
        for request_id, reason, frozen in ended:
            if (send := self._routed.get(request_id)) is None:
                continue
            params = self._thaw(frozen) or {}
            if engine == DECODER:
                if params.get("remote_block_ids") and _is_only_tokens(send):
                    self._conversations.append(((*send.prompt, *self._conditions.answers[request_id]), params))
            elif reason in ("abort", "error"):
                self._give_up(request_id)
            elif not self._pushes:
                self._handed_over.append(_with_params(send, params))

    def _give_up(self, request_id: str) -> None:
        self._routed.pop(request_id, None)
        self._to_abort.append(request_id)

    def _kill(self, engine: str) -> None:
        if (side := self.living.pop(engine, None)) is not None:
            self._cluster.kill(engine)
            for request_id in [it for it in self._routed if engine == DECODER or side.is_open(id_on(engine, it))]:
                self._give_up(request_id)

    def _step(self, line: s.Step) -> Moves:
        during = [it for arriving in line.during for it in self._route(arriving)]
        stepped = [line.on] if line.on else list(self.living)
        for engine, routed in (it for it in during if it[0] not in stepped):
            yield from self._play(engine, routed)
        for _ in range(line.times):
            for engine in stepped:
                own = tuple(it for name, it in during if name == engine)
                yield from self._turn(engine, s.Step(1, own, line.ready))
            during = []
            if not any(self._has_work(it) for it in stepped):
                break

    def _turn(self, engine: str, step: s.Step) -> Moves:
        """What the router has for the decoder reaches it just before its next step."""
        if engine == DECODER:
            sends, aborts, self._handed_over, self._to_abort = self._handed_over, self._to_abort, [], []
            lines: list[s.Line] = [it for it in sends if it.id in self._routed]
            for line in lines + [s.Cancel(it) for it in aborts if self._sides[DECODER].is_open(it)]:
                yield from self._play(engine, line)
        self._conditions.note_a_turn(engine)
        yield from self._play(engine, step)

    def _has_work(self, engine: str) -> bool:
        has_mail = engine == DECODER and bool(self._handed_over or self._to_abort)
        return engine in self.living and (has_mail or self._sides[engine].state.probe.has_work)

    def _drain(self) -> Moves:
        """Everything lands. When nothing else can happen, time passes, until each timeout has had its turn."""
        conditions, waited, pause = self._conditions, 0.0, 0.0
        self._cluster.set_notifications(s.PROMPT)
        for side in self.living.values():
            side.is_draining = True
        while True:
            before = self._pending()
            yield from self._run_until_quiet()
            waited = waited if self._pending() == before else 0
            is_waiting = any(it.state.probe.has_work and it.state.waits_for_the_peer for it in self.living.values())
            if not is_waiting or waited > 2 * conditions.longest_timeout:
                break
            if PREFILLER in self.living:
                self._leases.before_the_clock_runs()
            conditions.upset()
            renewing = max(conditions.lease / 3, waited / 100)
            pause = renewing if self._renews_a_lease() else max(2 * pause, conditions.lease)
            self._cluster.wait(pause)
            waited += pause
        for side in self.living.values():
            side.is_draining = False
            check_that_transfers_ended(side.state, waited)
        if (
            len(self.living) == len(self._sides)
            and not self._conversations
            and all(map(_is_at_ease, self.living.values()))
        ):
            conditions.calm_down()

    def _renews_a_lease(self) -> bool:
        """The decoder has a request whose blocks the prefiller keeps, and so must get to send its heartbeats."""
        kept = (clients_id(it) for _, it in self._sides[PREFILLER].state.transfers.pending)
        return len(self.living) == len(self._sides) and any(map(self._sides[DECODER].is_open, kept))

    def _pending(self) -> set[Transfer]:
        return {it for side in self.living.values() for it in side.state.transfers.pending.values()}

    def _run_until_quiet(self) -> Moves:
        states = [it.state for it in self.living.values()]
        for state in states:
            state.quiet_turns, state.spins_until_a_transfer_ends = 0, False
        while self._cluster.copies_in_flight or any(self._goes_on(it) for it in self.living):
            if any(it.has_long_stalled() for it in self.living.values()):
                return
            if (turns := max(it.turns for it in states)) > self._most_turns:
                raise CannotJudge(f"the engines are still busy after {turns:,} turns, though no check broke")
            is_news = bool(self._cluster.copies_in_flight)
            self._cluster.land(s.DIRECTIONS)
            for engine, side in self.living.items():
                turns = side.state.turns
                yield from self._turn(engine, s.Step())
                yield from ((engine, move) for move in side.abort_overdue_requests())
                is_quiet = side.state.quiet_turns or side.state.spins_until_a_transfer_ends
                is_news |= side.state.turns > turns and not is_quiet
            for state in (it for it in states if is_news and it.waits_for_the_peer):
                state.quiet_turns = 0

    def _goes_on(self, engine: str) -> bool:
        side = self._sides[engine]
        if engine == DECODER and (self._handed_over or self._to_abort):
            return True
        is_quiet = side.state.quiet_turns >= _QUIET_TURNS or side.state.spins_until_a_transfer_ends
        return side.can_go_on() and not (side.state.waits_for_the_peer and is_quiet)

    def _expect(self, line: s.Expect) -> None:
        waiting = {it.id for it in self._handed_over}
        for request_id in line.finished:
            where = [name for name, it in self.living.items() if it.is_open(id_on(name, request_id))]
            if where or (request_id in waiting and request_id in self._routed):
                place = f"on the {where[-1]}" if where else "with the router"
                self._sides[DECODER].state.report(EXPECTED, request_id, f"it is still {place}")


def _is_at_ease(side: SideDriver) -> bool:
    state = side.state
    return not (state.findings or state.probe.held or state.probe.has_work or state.probe.paused or state.probe.asleep)


def _is_only_tokens(send: s.Send) -> bool:
    return not (send.salt or send.lora or send.images or send.embeddings)


def _with_params(send: s.Send, params: dict[str, Any]) -> s.Send:
    sampling = send.sampling or {}
    return replace(send, sampling={**sampling, "extra_args": {**sampling.get("extra_args", {}), _PARAMS: params}})
