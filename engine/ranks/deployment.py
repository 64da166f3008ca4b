"""The ranks of one scenario, their client and their coordinator, and the queues between them."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from vllm_trace.engine.ranks.balancer import Balancer, Message, call_message
from vllm_trace.engine.ranks.coordinator import Coordinator
from vllm_trace.engine.ranks.rank import Rank
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s

_THE_COORDINATOR = -1
"""The client index under which an engine writes to it."""


class OfflineClient:
    """In place of the `LLM` of each rank, when all run one program: every rank gets everything."""

    def __init__(self, count: int, to_a_rank: Callable[[int, Message], None]) -> None:
        self._ranks, self._to_a_rank = range(count), to_a_rank
        self._call_ids, self._replies_due = itertools.count(1), 0

    def add(self, message: Message) -> None:
        for rank in self._ranks:
            self._to_a_rank(rank, message)

    def abort(self, request_id: str) -> None:
        self.add(ev.Abort([request_id], ev.QUEUE, False))

    def call(self, method: str, args: Collection[Any]) -> None:
        self._replies_due = len(self._ranks)
        self.add(call_message(next(self._call_ids), method, args))

    @property
    def is_calling(self) -> bool:
        return bool(self._replies_due)

    def from_a_rank(self, outputs: Any) -> None:
        self._replies_due -= outputs.utility_output is not None


class Deployment:
    def __init__(self, ranks: list[Rank], to_a_rank: Callable[[int, Message], None]) -> None:
        """`to_a_rank` gets what the client sends. It is for the driver to say when that arrives."""
        self.ranks, self.threads, self.collectives = ranks, ranks[0].threads, ranks[0].collectives
        self.held: set[tuple[str, int | None]] = set()
        """The queues that deliver nothing, each with its rank."""
        self.misaddressed: list[int] = []
        """The ranks that have written to a coordinator, though there is none."""
        self.num_statistics = 0
        """How many SchedulerStats the ranks have sent to the client."""
        self.published: list[list[list[int]]] = []
        """Each time that the coordinator has published them, every rank's numbers of waiting and running requests."""
        self._queues = defaultdict[tuple[str, int | None], deque[Callable[[], None]]](deque)
        self.balancer: Balancer | None = None
        self._coordinator: Coordinator | None = None
        if ranks[0].has_coordinator:
            self._coordinator = Coordinator(len(ranks), self.threads, self._to_the_balancer, self._start_a_wave)
            self.balancer = Balancer(ranks[0].core.vllm_config, to_a_rank, self._to_the_coordinator)
        self.client = self.balancer or OfflineClient(len(ranks), to_a_rank)

    @property
    def is_ready(self) -> bool:
        return self._coordinator is None or self._coordinator.is_ready

    def _post(self, queue: str, rank: int | None, deliver: Callable[..., None], *message: Any) -> None:
        self._queues[queue, rank].append(functools.partial(deliver, *message))

    def _to_the_balancer(self, frame: bytes) -> None:
        assert self.balancer is not None
        if (counts := msgspec.msgpack.decode(frame)[0]) is not None:
            self.published.append([it[:2] for it in counts])
        self._post(s.STATS, None, self.balancer.from_the_coordinator, frame)

    def _to_the_coordinator(self, frame: bytes) -> None:
        assert self._coordinator is not None
        self._post(s.STATS, None, self._coordinator.from_the_balancer, frame)

    def _start_a_wave(self, wave: int, excluded_rank: int | None) -> None:
        for rank in self.ranks:
            self._post(s.WAKEUPS, rank.number, rank.start_a_wave, wave, excluded_rank)

    def _take_outputs(self, rank: Rank) -> None:
        """As its output thread does."""
        written = rank.core.output_queue.queue
        while written:
            client, outputs = written.popleft()
            outputs.engine_index = rank.number
            if client != _THE_COORDINATOR:
                self.num_statistics += outputs.scheduler_stats is not None
                self._post(s.OUTPUTS, rank.number, self.client.from_a_rank, outputs)
            elif self._coordinator is not None:
                self._post(s.REPORTS, rank.number, self._coordinator.from_a_rank, outputs)
            else:
                self.misaddressed.append(rank.number)

    def settle(self) -> None:
        """Run everything until it waits. Raises what the coordinator's or the load balancer's code raises."""
        while True:
            if self.balancer is not None:
                self.balancer.settle()
            self.threads.settle()
            for rank in self.ranks:
                self._take_outputs(rank)
            due = [it for key, it in self._queues.items() if it and key not in self.held]
            if not due:
                return
            for queue in due:
                while queue:
                    queue.popleft()()

    def wait(self, seconds: float) -> None:
        """Let time pass, from one of the coordinator's timeouts to the next."""
        end = self.threads.now + seconds
        while (soonest := self.threads.soonest_timeout) <= end:
            self.threads.now = soonest
            self.settle()
        self.threads.now = end

    def close(self) -> None:
        if self.balancer is not None:
            self.balancer.close()
