"""One data-parallel rank: the places at which its busy loop waits for its turn, for input, or for its peers."""

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from vllm.config import ParallelConfig
from vllm.v1.engine import EngineCoreRequestType

from vllm_trace.engine.interface import WEIGHT_UPDATE, Hung
from vllm_trace.engine.ranks.collectives import FORWARD_PASS, Collective, Collectives, Entry, ProcessGroup
from vllm_trace.engine.standins.link import nothing, replaced
from vllm_trace.engine.standins.threads import Threads
from vllm_trace.engine.tap.answers import wrap
from vllm_trace.traces import calls

_MOST_STEPS_UNASKED = 100
_own = threading.local()


class Rank:
    """The engine's executor and its `dp_group` call this on the rank's thread. All else is for the driver's thread."""

    core: Any

    def __init__(self, number: int, collectives: Collectives, threads: Threads, *, has_coordinator: bool) -> None:
        self.number, self.has_coordinator = number, has_coordinator
        self.collectives, self.threads = collectives, threads
        self.turns_granted = 0
        """How many more times its loop may step."""
        self.wants_a_turn = self.is_idle = False
        self.on_a_dummy_batch: Callable[[], None] = nothing
        self._latest = Collective(is_over=True)
        self._on_rest: Callable[[], None] = nothing
        self._on_waking: Callable[[], None] = nothing
        self._depth = self._steps_unasked = 0

    def own_config(self, config: Any) -> Any:
        """With its rank filled in, as vLLM's launcher does."""
        config = copy.copy(config)
        parallel = vars(config)["parallel_config"] = copy.copy(config.parallel_config)
        vars(parallel).update({f"data_parallel_{it}": self.number for it in ("rank", "rank_local", "index")})
        return config

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """While its engine is constructed."""
        group = ProcessGroup(self.number, self.collectives)

        def join(config: Any, return_store: bool = False) -> Any:
            return (group, None) if return_store else group

        with replaced(ParallelConfig, "stateless_init_dp_group", join):
            yield

    def run(self, on_rest: Callable[[], None], on_waking: Callable[[], None]) -> None:
        """Run the busy loop, on the rank's thread. `on_rest` follows each input, chore and step that the loop handles.

        `on_waking` is called whenever another thread may have run.
        """
        core, self._on_rest, self._on_waking = self.core, on_rest, on_waking
        _own.threads = self.threads
        if holds := sys.modules.get("vllm.v1.core.sched.dp_prefill_hold"):
            vars(holds)["time"] = SimpleNamespace(monotonic=lambda: getattr(_own, "threads", self.threads).now)
        wrap(core.input_queue, "get", self._get_an_input)
        wrap(core, "_process_input_queue", self._process_inputs)
        wrap(core, "_process_engine_step", self._step)
        wrap(core, "_handle_client_request", self._until_at_rest)
        wrap(core, calls.IDLE_CALLBACKS, self._do_chores)
        on_waking()
        with contextlib.suppress(SystemExit):
            core.run_busy_loop()

    def _wait(self, until: Callable[[], object]) -> None:
        self.threads.wait(until)
        self._on_waking()

    def _get_an_input(self, get: Callable[..., Any], block: bool = True, timeout: float | None = None) -> Any:
        if block:
            self.is_idle = True
            self._wait(lambda: self.core.input_queue.queue)
            self.is_idle, self._steps_unasked = False, 0
        return get(False)

    def _process_inputs(self, process: Callable[[], None]) -> None:
        """Inputs that arrive before its turn are handled before its step. With work at hand, vLLM takes only those."""
        process()
        while self.core.has_work() and not self.turns_granted:
            self.wants_a_turn = True
            self._wait(lambda: self.turns_granted or self.core.input_queue.queue)
            self.wants_a_turn = False
            if self.core.input_queue.queue:
                process()
        if self.core.has_work():
            self.turns_granted, self._steps_unasked = self.turns_granted - 1, 0

    def _step(self, step: Callable[[], Any]) -> Any:
        self._steps_unasked += 1
        if self._steps_unasked > _MOST_STEPS_UNASKED:
            raise Hung("its busy loop goes round and round without looking at its input queue")
        return self._until_at_rest(step)

    def _do_chores(self, notify: Callable[[], None]) -> None:
        self._until_at_rest(notify) if self.core._idle_state_callbacks else notify()

    def _until_at_rest(self, method: Callable[..., Any], *args: Any) -> Any:
        self._depth += 1
        result = method(*args)
        self._depth -= 1
        if not self._depth:
            self._on_rest()
        return result

    def launch(self, batch: int) -> Collective:
        """Its workers begin a forward pass. The engine goes on."""
        return self._enter(Entry(FORWARD_PASS, f"the forward pass of batch {batch}"))

    def on_a_call_to_the_workers(self, method: Any) -> None:
        """They answer once they are through with all earlier ones."""
        if method == calls.DUMMY_BATCH:
            self.on_a_dummy_batch()
            self._enter(Entry(FORWARD_PASS, "a dummy batch"))
        elif method == WEIGHT_UPDATE:
            self._enter(Entry(WEIGHT_UPDATE, "the client's collective"))
        self.wait_for(self._latest)

    def _enter(self, entry: Entry) -> Collective:
        self._latest = self.collectives.of_the_workers.enter(self.number, entry)
        return self._latest

    def wait_for(self, collective: Collective) -> None:
        self.collectives.wait(self.number, collective)
        self._on_waking()

    def start_a_wave(self, wave: int, excluded_rank: int | None) -> None:
        self.core.input_queue.put_nowait((EngineCoreRequestType.START_DP_WAVE, [wave, excluded_rank]))

    def update_weights(self, call_id: int) -> None:
        self.core.input_queue.put_nowait(
            (EngineCoreRequestType.UTILITY, (0, call_id, "collective_rpc", [WEIGHT_UPDATE]))
        )

    @property
    def is_running(self) -> bool:
        """Its loop waits for nothing."""
        return not (self.is_idle or self.wants_a_turn or self.number in self.collectives.awaited)

    @property
    def request_counts(self) -> list[int]:
        """How many requests wait, and how many run."""
        running, waiting = self.core.scheduler.get_request_counts()
        return [waiting, running]

    @property
    def wave(self) -> int:
        return int(self.core.current_wave)

    @property
    def sync_interval(self) -> int:
        """Older releases have no setting for it."""
        return int(getattr(self.core, "dp_sync_interval", 32))

    @property
    def place(self) -> str:
        """Where its loop stands, in words."""
        core = self.core
        if (collective := self.collectives.awaited.get(self.number)) is not None:
            doing = f"waits in {collective.entries[self.number].words}"
        else:
            doing = "is idle" if self.is_idle else "is about to step"
        return f"rank {self.number} {doing} (wave {self.wave}{', paused' * core.is_scheduler_paused()})"


def new_ranks(count: int, stack: contextlib.ExitStack, *, has_coordinator: bool) -> list[Rank]:
    """The stack ends their threads."""
    stack.callback((threads := Threads()).close)
    collectives = Collectives(count, threads)
    return [Rank(it, collectives, threads, has_coordinator=has_coordinator) for it in range(count)]
