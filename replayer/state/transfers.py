"""The KV transfers that the connector has taken on and not yet reported."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life

Direction = Literal["load", "save"]


@dataclass(frozen=True)
class Completion:
    """The connector's report that a transfer is over."""

    direction: Direction
    request_id: str
    failed: bool = False


@dataclass(eq=False)
class Transfer:
    direction: Direction
    life: Life
    step: int
    """The first SchedulerOutput that can tell the workers of it."""
    blocks: set[int]
    tables: list[list[int]] = field(default_factory=list)
    """For a load, the request's blocks in each KV cache group."""
    span: range = range(0)
    """For a load, the positions that it fills."""
    asynchronous: bool = True
    excess: int = 0
    """For a load, how many more tokens the scheduler asked for than the connector had offered."""
    invalid: set[int] = field(default_factory=set)
    displaces: "Transfer | None" = None
    """An earlier transfer in the same direction, under the same id, that was still pending when this began."""


class Transfers:
    def __init__(self, block_sizes: list[int]) -> None:
        self._block_sizes = block_sizes
        self._lookups: dict[str, tuple[int, int, bool]] = {}
        self.pending: dict[tuple[Direction, str], Transfer] = {}
        self.failed_loads: set[str] = set()
        """The ids for which a driver has made up a failed load."""
        self.are_followed = False
        """The connector's own copies are known. Otherwise a load is trusted to bring what was offered."""
        self.sees_the_peer = False
        """The run has a prefiller and a decoder."""
        self.locked: list[str] = []
        """The requests that hold locks in the connector's store."""
        self.writes_in_flight = 0
        """To a tier below the CPU's. An engine may wait for them, but need not."""
        self.copies_in_flight = self._repeats = 0
        self._copied: set[tuple[bool, int]] = set()
        """The blocks that were saved (True) or loaded since a batch last computed anything."""

    @property
    def waits_for_a_copy(self) -> bool:
        """Not if the connector copies the same blocks over and over."""
        return bool(self.copies_in_flight or self.writes_in_flight) and self._repeats < 2

    def note_copies(self, pairs: list[list[int]]) -> bool:
        """Returns whether any of them is progress."""
        blocks = {(target < 0, max(source, target)) for source, target in pairs}
        is_progress = not blocks <= self._copied
        self._copied |= blocks
        self._repeats = 0 if is_progress else self._repeats + bool(blocks)
        return is_progress

    def note_a_forward_pass(self) -> None:
        self._copied, self._repeats = set(), 0

    def answered(self, event: ev.Answer, life: Life, steps: int) -> Transfer | None:
        """Returns the transfer that this answer starts. A synchronous load is never pending."""
        args, value = event.fields.get("args", []), event.fields.get("value")
        transfer = None
        if event.name == ev.LOOKUP and value:
            self._lookups[life.request_id] = (args[0], value[0] or 0, bool(value[1]))
        elif event.name == ev.ALLOCATED and args and life.request_id in self._lookups:
            local, offered, asynchronous = self._lookups.pop(life.request_id)
            tables, span = args[0], range(local, local + min(args[1], offered))
            sized = zip(tables, self._block_sizes, strict=False)
            blocks = {it for table, size in sized for it in table[span.start // size : -(-span.stop // size)]}
            if args[1]:
                transfer = Transfer("load", life, steps + 1, blocks, tables, span, asynchronous, args[1] - len(span))
        elif event.name == ev.REQUEST_FINISHED:
            self._lookups.pop(life.request_id, None)
            if value and value[0]:
                transfer = Transfer("save", life, steps + 1, {it for table in args[0] for it in table})
        if transfer is not None and transfer.asynchronous:
            transfer.displaces = self.pending.get((transfer.direction, life.request_id))
            self.pending[transfer.direction, life.request_id] = transfer
        return transfer

    def note_failures(self, invalid: set[int], failed: set[str]) -> None:
        for (direction, request_id), transfer in self.pending.items():
            if direction == "load":
                transfer.invalid |= transfer.blocks if request_id in failed else transfer.blocks & invalid


def reports(loaded: list[str], saved: list[str]) -> list[tuple[Direction, str]]:
    """In the order in which the scheduler handles them."""
    sides: tuple[tuple[Direction, list[str]], ...] = (("load", loaded), ("save", saved))
    return [(direction, request_id) for direction, ids in sides for request_id in ids]


def failures(event: ev.ModelOutput) -> tuple[set[int], set[str]]:
    """The blocks, and the requests, whose load the workers report as failed."""
    report = event.fields.get("kv_connector_output", {})
    blocks, requests = (report.get(name, {}).get("items", ()) for name in ("invalid_block_ids", "failed_recving"))
    return set(blocks), set(requests)
