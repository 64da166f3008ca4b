"""Running checksums, one a step, with which the viewer bisects for the first step at which two runs differ."""

import bisect
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from vllm_trace.replayer.journal.changes import WORKER
from vllm_trace.replayer.journal.store import Store
from vllm_trace.traces.requests import LifeKey

FREE_BLOCKS, MODEL_INPUT = "free blocks", f"{WORKER}model input"
COUNTS = ("num_computed_tokens", "num_output_placeholders", "num_tokens", FREE_BLOCKS)
"""The fields that mean the same in all releases."""


class FieldChecksums:
    """A running checksum for each field, since a patch or another release may have fields that the other run lacks."""

    def __init__(self) -> None:
        self._step = 0
        self._before_this_step: dict[str, int] = {}
        self._changes: defaultdict[str, dict[LifeKey, Any]] = defaultdict(dict)

    @property
    def fields(self) -> list[str]:
        """The fields' names, in the order of `packed`."""
        return list(self._before_this_step)

    def note(self, step: int, field: str, life: LifeKey, value: Any) -> None:
        """The field has a new value. Of several in one step, the last counts."""
        if step > self._step:
            self._before_this_step = self._checksums()
            self._changes.clear()
            self._step = step
        self._before_this_step.setdefault(field, 0)
        self._changes[field][life] = value

    def packed(self) -> bytes:
        return array("I", self._checksums().values()).tobytes()

    def _checksums(self) -> dict[str, int]:
        checksums = dict(self._before_this_step)
        for field, changes in self._changes.items():
            checksums[field] = zlib.crc32(repr((self._step, sorted(changes.items()))).encode(), checksums[field])
        return checksums


def first_in_outputs(one: Store, other: Store) -> int | None:
    """The first step at which two runs schedule, output or raise something different."""
    through = min(it.facts().get("through", 0) for it in (one, other))
    return _first(through, lambda step: _checksum_at(one, step) != _checksum_at(other, step))


def first_in_states(one: Store, other: Store, fields: Collection[str] | None) -> int | None:
    """The first step at which two journals of states differ in these fields, or else in any that both have."""
    mine, theirs = one.facts(), other.facts()
    if "since" not in mine or mine["since"] != theirs.get("since"):
        return None
    shared = set(mine["checksummed"]) & set(theirs["checksummed"])
    if fields is not None:
        shared &= set(fields)
    if mine["runner"] != theirs["runner"]:
        shared = {it for it in shared if not it.startswith(WORKER)}

    def checksums(store: Store, names: list[str], step: int) -> dict[str, int]:
        by_field = dict(zip(names, array("I", _checksum_at(store, step) or b""), strict=False))
        return {name: by_field.get(name, 0) for name in shared}

    def differs(step: int) -> bool:
        return checksums(one, mine["checksummed"], step) != checksums(other, theirs["checksummed"], step)

    return _first(min(mine["through"], theirs["through"]), differs)


def _first(through: int, differs: Callable[[int], bool]) -> int | None:
    step = bisect.bisect_left(range(1, through + 1), True, key=differs) + 1
    return step if step <= through else None


def _checksum_at(store: Store, step: int) -> Any:
    found = store.select("checksum FROM steps WHERE step <= ? ORDER BY step DESC LIMIT 1", step).fetchone()
    return found and found[0]
