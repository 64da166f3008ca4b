"""Record and reproduce the order in which vLLM iterates over a set of ids, which depends on the hash seed."""

from collections.abc import Collection
from typing import Any

from vllm_trace.traces import events as ev


class WalkOrder(set[str]):
    """A set of ids that is walked in a given order, whatever the process's hash seed."""

    def __init__(self, ids: Collection[str]) -> None:
        self._order = list(dict.fromkeys(list(ids)))
        super().__init__(self._order)

    def __iter__(self) -> Any:
        rest = set(super().__iter__()).difference(self._order)
        return iter([it for it in self._order if it in self] + sorted(rest))


def has_walk_order(ids: Any) -> bool:
    return isinstance(ids, list | tuple | set | frozenset) and len(set(ids)) > 1


def walk_order(ids: Any) -> ev.Answer | None:
    """vLLM walks set(ids). A set built from the same ids in the same process has the same order."""
    if not has_walk_order(ids):
        return None
    return ev.Answer(ev.WALK_ORDER, None, {"value": list(ids if isinstance(ids, WalkOrder) else set(ids))})
