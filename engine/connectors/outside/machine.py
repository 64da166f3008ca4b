"""The GPUs and the machine of each engine that runs a real connector, and the cluster that the machines share."""

import contextlib
import mmap
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from vllm_trace.engine.connectors.memory import HostPages, KvMemory
from vllm_trace.engine.connectors.streams import CopyEngine, Pair
from vllm_trace.engine.interface import Place, StandInFailed
from vllm_trace.engine.standins.blame import is_a_lack_of_ours, where_in_vllm
from vllm_trace.engine.standins.threads import Threads
from vllm_trace.traces.scenario import schema as s

_FIRST_PORT = 5600


def _swap_the_gpu(gpu: "Gpu | None") -> "Gpu":
    before, Gpu.active = Gpu.active, gpu or Gpu.active
    Machine.active = Gpu.active.machine
    return before


class Cluster:
    def __init__(self) -> None:
        self.threads = Threads(self._finish_awaited_copies, self.on_error, _swap_the_gpu)
        self.machines: list[Machine] = []
        self.wire = CopyEngine()
        """The copies between two machines."""
        self.on_copy: Callable[[Place, Place], None] = lambda source, target: None
        self.listeners: dict[str, Any] = {}
        """The sockets that are bound, by address."""
        self.agents: dict[str, Any] = {}
        """NIXL's, by name."""
        self.errors: list[str] = []
        """What the connectors have caught, or died of in a thread, since the last batch."""
        self.has_had_faults = False
        """The scenario has made a copy or a lookup fail, or has killed an engine."""
        self.has_had_delays = False
        """It has let time pass, or has held notifications back."""
        self._notifications = s.PROMPT
        self._late: list[Callable[[], None]] = []

    def machine(self, name: str | None) -> "Machine":
        """A new one, for the prefiller, the decoder or an engine that is alone."""
        self.machines.append(machine := Machine(self, name, len(self.machines)))
        return machine

    def on_error(self, error: Exception) -> None:
        """Connectors take any exception for a failed transfer, which would hide a lack in our stand-ins."""
        if is_a_lack_of_ours(error):
            raise StandInFailed(f"the connector met {type(error).__name__}: {error}") from error
        self.errors.append(f"{type(error).__name__} in {where_in_vllm(error) or 'a thread'}")

    def _finish_awaited_copies(self) -> bool:
        return any(gpu.copies.finish_those_awaited() for it in self.machines for gpu in it.gpus)

    def notify(self, deliver: Callable[[], None]) -> None:
        if self._notifications == s.PROMPT:
            deliver()
        elif self._notifications == s.LATE:
            self._late.append(deliver)

    def set_notifications(self, how: str) -> None:
        self._notifications = how
        self.has_had_delays |= how != s.PROMPT
        while how == s.PROMPT and self._late:
            self._late.pop(0)()
        self.threads.settle()

    def land(self, directions: Collection[str]) -> None:
        self.wire.let_land(directions)
        self.threads.settle()

    def fail(self, directions: Collection[str]) -> None:
        self.has_had_faults = True
        self.wire.let_fail(directions)
        self.threads.settle()

    def wait(self, seconds: float) -> None:
        self.has_had_delays = True
        self.threads.now += seconds
        self.threads.settle()

    def kill(self, name: str) -> None:
        next(it for it in self.machines if it.name == name).is_dead = True
        self.fail(s.DIRECTIONS)

    @property
    def last_engine(self) -> str:
        """The one whose thread ran last."""
        return str(self.threads.last_context.machine.name)

    @property
    def now(self) -> float:
        return self.threads.now

    @property
    def copies_in_flight(self) -> int:
        return len(self.wire.in_flight)


class Machine:
    active: ClassVar["Machine"]
    """The one whose engine runs now. vLLM's modules are shared by all, so the stand-ins in them look here."""

    def __init__(self, cluster: Cluster, name: str | None, number: int) -> None:
        self.cluster, self.name, self.port = cluster, name, _FIRST_PORT + number
        self.gpus = [Gpu(self, 0)]
        """One for each tensor-parallel worker. The checks follow the last."""
        self.host_pages = HostPages()
        self.is_dead = False
        self.fails_lookups = False
        self.worker_clock_ahead = 0
        self.store: Any = None
        self.tally: Counter[str] = Counter()
        self.shared_memory: mmap.mmap | None = None
        self.files: dict[str, list[int]] = {}
        self.objects: dict[str, list[int]] = {}
        """The host pages that stand for each file, and for each key in Mooncake's store."""
        self.dropped_a_peer_after: list[float] = []
        """Since the last batch: for each peer that it has forgotten, the seconds since their last transfer."""
        self._clock_origin = 100_000.0 * (1 + number)  # perf_counter counts from a machine's start
        self.activate()

    def activate(self) -> None:
        Machine.active, Gpu.active, self.cluster.threads.clock_origin = self, self.gpus[-1], self._clock_origin


class Gpu:
    active: ClassVar["Gpu"]
    """That of the worker that runs now. While the scheduler's side runs, it is the one that the checks follow."""
    memory: KvMemory

    def __init__(self, machine: Machine, rank: int) -> None:
        self.machine, self.rank = machine, rank
        self.copies = CopyEngine()
        """Those between it and the host's memory or the store."""
        self.agent: Any = None

    @property
    def is_followed(self) -> bool:
        return self is self.machine.gpus[-1]

    def copy_and_wait(self, pairs: list[Pair], direction: str) -> bool:
        """Block this thread for a copy to or from a store. Returns False if it fails."""
        copy = self.copies.start_apart(pairs, direction)
        copy.is_awaited = True
        self.machine.cluster.threads.wait(lambda: copy.is_over)
        return not copy.has_failed

    @contextlib.contextmanager
    def in_its_worker(self) -> Iterator[None]:
        Gpu.active = self
        self.machine.cluster.threads.clock_origin += self.machine.worker_clock_ahead
        try:
            yield
        finally:
            self.machine.activate()
