"""Replay the recordings of all data-parallel ranks together, each through its own busy loop.

Each rank gets its recorded inputs, with the coordinator's wake-ups, and must step exactly when it did. What the ranks
decide together is computed again. A hang shows as a rank that is left in a collective.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from vllm_trace.engine.interface import BusyLoop, Halt, Hung, Move, StandInFailed
from vllm_trace.engine.running import RunningEngine
from vllm_trace.replayer.drivers.exact import ExactDriver
from vllm_trace.replayer.protocol import Run
from vllm_trace.replayer.results import Change
from vllm_trace.replayer.run.loop import Runner
from vllm_trace.replayer.run.ranks.checks import Lockstep
from vllm_trace.replayer.run.several import MakeRunner, Several
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import Cause, Obstacle
from vllm_trace.traces.scenario.schema import rank_name

_LONGEST_WAKE_UP_US = 5_000_000
"""A rank that is still idle so long after its peer has entered a collective will never come."""


def _as_an_input(event: ev.Event) -> ev.Event:
    """A lone rank's replay passes over the note of a wake-up."""
    if isinstance(event, ev.Note) and event.name == ev.START_DP_WAVE:
        return ev.Call(ev.START_DP_WAVE, ev.QUEUE, event.fields)
    return event


class _RecordedRank(ExactDriver):
    def __init__(self, events: Iterable[ev.Stamped], engine: RunningEngine) -> None:
        super().__init__(self._read(events), engine.header, knows_rows=True)
        assert engine.rank is not None
        self._engine, self.rank = engine, engine.rank
        self._entries: Iterator[Move] = super().moves()
        self._decisions = deque[tuple[int, object]]()
        """Each recorded start or end of a wave that is yet to come, after how many turns."""
        self._turns = 0
        self._wave_ended_us = self._latest_us = 0
        self.shut_down_us: int | None = None

    def _read(self, events: Iterable[ev.Stamped]) -> Iterator[ev.Stamped]:
        """A shutdown ends it, since the ranks then go at different times."""
        turns = 0
        for stamped in (events := iter(events)):
            event = stamped.event
            turns += isinstance(event, ev.Turn)
            if isinstance(event, ev.End) or (isinstance(event, ev.Call) and event.name == calls.SHUTDOWN_REQUESTED):
                self.shut_down_us = stamped.time_us - self._wave_ended_us
                deque(events, maxlen=0)  # for the frontend's last notes
                yield stamped._replace(event=ev.End())
                return
            if isinstance(event, ev.Note) and event.name == ev.ENGINES_RUNNING:
                self._decisions.append((turns, event.fields.get("value")))
                self._wave_ended_us = stamped.time_us
            if isinstance(event, ev.Turn):
                self._latest_us = stamped.time_us
            yield stamped._replace(event=_as_an_input(event))

    @property
    def last_turn_us(self) -> int:
        """This and `shut_down_us` count from the end of the last wave, which is one moment for all ranks."""
        return self._latest_us - self._wave_ended_us

    def feed(self) -> None:
        """At rest: queue the next recorded input, or let the loop step. It does its chores by itself."""
        move = next(self._entries, None) if not self._expected else None
        self.rank.turns_granted = int(isinstance(move, ev.Turn))
        if isinstance(move, ev.Call) and move.name == ev.START_DP_WAVE:
            self.rank.start_a_wave(*self._wake_up(move))
        elif isinstance(move, ev.Action) and move.via == ev.QUEUE:
            self._engine.deliver(move)

    def _wake_up(self, call: ev.Call) -> tuple[int, int | None]:
        """Older releases may name the excluded rank by its socket's identity, which excludes none."""
        match call.fields.get("value"):
            case [int(wave), excluded]:
                return wave, excluded if isinstance(excluded, int) else None
        raise StandInFailed("a START_DP_WAVE is recorded without its wave", Cause.UNSUPPORTED)

    def after_move(self) -> None:
        """A crash after a step may come from the dummy batch or the all-reduce that follow it."""
        if not self.ends_in_a_crash:
            super().after_move()

    @property
    def ends_in_a_crash(self) -> bool:
        return len(self._expected) == 1 and isinstance(self._expected[0].event, ev.Crash)

    @property
    def got_further(self) -> bool:
        """Whether the recording goes on after the place at which the replay stands."""
        return any(not isinstance(it.event, ev.Crash) for it in self._expected) or not self._is_last

    def before_event(self, step: int, event: ev.Event) -> None:
        self._turns += isinstance(event, ev.Turn)
        if isinstance(event, ev.Note) and event.name == ev.ENGINES_RUNNING:
            recorded = self._decisions.popleft() if self._decisions else None
            if recorded != (made := (self._turns, event.fields["value"])) and (recorded or self.got_further):
                self._diverge(Change(None, "the turn and the value of engines_running", recorded, made))
        super().before_event(step, _as_an_input(event))

    def give_up(self) -> None:
        """The loop does not do what the recording has next. Raises `Halt`."""
        self._mismatch(None)


class RecordedRanks(Several):
    def __init__(
        self,
        events: Sequence[Iterable[ev.Stamped]],
        engines: Sequence[RunningEngine],
        states: Sequence[RunState],
        make: MakeRunner,
    ) -> None:
        self._sides = [_RecordedRank(*it) for it in zip(events, engines, strict=True)]
        self._all = [make(*it, ()) for it in zip(engines, states, self._sides, strict=True)]
        names = list(map(rank_name, range(len(engines))))
        super().__init__(dict(zip(names, states, strict=True)), dict(zip(names, self._all, strict=True)))
        self._lockstep = Lockstep([it.rank for it in self._sides], states)
        for side in self._sides:
            side.rank.on_a_dummy_batch = functools.partial(self._lockstep.check_a_dummy_batch, side.rank.number)
        self._is_a_saved_run, self._doubt = engines[0].probe.is_a_saved_run, ""

    def _run(self, side: _RecordedRank, runner: Runner) -> None:
        def on_rest() -> None:
            runner.come_to_rest()
            self._note_findings()
            side.feed()

        side.feed()
        runner.make(BusyLoop(on_rest))

    def advance(self) -> None:
        threads, self.is_over = self._sides[0].rank.threads, True
        for side, runner in zip(self._sides, self._all, strict=True):
            threads.start(functools.partial(self._run, side, runner))
        try:
            threads.settle()
            if not any(it.monitor.raised for it in self._all):
                self._judge_the_end()
        except (Halt, Hung) as error:
            self._all[next((it.rank.number for it in self._sides if it.rank.is_running), 0)].stop(error)

    def _judge_the_end(self) -> None:
        """Every rank has got to the end of its recording, or waits for a peer."""
        sides, awaited = self._sides, self._sides[0].rank.collectives.awaited
        is_hung = is_mismatched = not self._lockstep.check_the_collectives()
        for number, collective in awaited.items():
            waiting, missing = sides[number], [it for it in sides if it.rank.number not in collective.entries]
            if waiting.got_further:
                continue  # the recorded one got through, so a peer's recording ends too soon
            is_hung |= any(it.rank.number in awaited or self._stays_idle(it, waiting) for it in missing)
            if any(it.rank.is_idle and not it.got_further for it in missing):
                self._doubt = f"The recordings end where {self._lockstep.places}. That may be a hang, or only a kill."
        if is_hung:
            self._doubt = ""
            if not is_mismatched:
                self._lockstep.report_who_waits()
            for side in sides:
                side.fidelity.crash = None  # its timeout
            return
        are_all_whole = all(it.got_further for it in sides)
        for side in sides:
            if side.ends_in_a_crash or (side.got_further and (side.rank.is_idle or are_all_whole)):
                side.give_up()

    def _stays_idle(self, peer: _RecordedRank, waiting: _RecordedRank) -> bool:
        if not peer.rank.is_idle or peer.got_further:
            return False
        has_outlived = peer.shut_down_us is not None and peer.shut_down_us > waiting.last_turn_us + _LONGEST_WAKE_UP_US
        is_final = self._is_a_saved_run and peer.shut_down_us is not None
        return is_final or has_outlived or waiting.fidelity.crash is not None

    def finish(self) -> Run:
        for runner in self._all:
            runner.is_over = True  # its thread may emit events as it is unwound
        run = self._merged(self._runners, was_cut_off=any(not it.rank.is_idle for it in self._sides))
        told = [it.fidelity for it in self._sides]
        raising = [it.fidelity for it, runner in zip(self._sides, self._all, strict=True) if runner.monitor.raised]
        flawed = [it for it in told if it.divergence] + raising + [it for it in told if it.outside or it.gap]
        if raising and not flawed[0].divergence:
            run.obstacle = None  # its peers' workers fail with it
        elif self._doubt and not run.findings:
            run.obstacle = run.obstacle or Obstacle(self._doubt)
        return replace(run, fidelity=next(iter(flawed), replace(told[0], crash=None)))
