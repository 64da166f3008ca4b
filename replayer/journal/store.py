"""One SQLite file of the viewer's index. Rows are collected in memory, and written a few times a second."""

import enum
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from vllm_trace.replayer.failure import Finding
from vllm_trace.replayer.results import Result
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import LifeKey

LANES, STATES = "lanes.db", "states.db"
OPEN = 2**62
"""The last step of what has not ended yet."""
ENGINE = 0
"""In place of a request's serial number, for marks that belong to no request."""
BUCKET = 256
"""The unfinished requests are listed once in so many steps."""

_RECORDS: dict[str, Any] = {"crash": Raised | None, "findings": list[Finding]}
_SECONDS_A_WRITE = 0.3
# A life is the columns id and n. A step's checksum covers all steps before it too.
_TABLES = {
    "facts": "name, value, PRIMARY KEY (name)",
    "steps": "step, checksum, used_blocks, in_flight, PRIMARY KEY (step)",
    "holdings": "block, first, id, n, last, PRIMARY KEY (block, first, id, n)",
    "lives": "serial, id, n, client_id, first, last, PRIMARY KEY (serial)",
    "alive": "bucket, serial, PRIMARY KEY (bucket, serial)",
    "phases": "serial, step, phase, in_flight, PRIMARY KEY (serial, step)",
    "marks": "serial, step, number, mark, PRIMARY KEY (serial, step, number)",
    "states": "id, n, first, changes, PRIMARY KEY (id, n, first)",
}
_INDEXES = {"lives_by_id": "lives (id, n)", "lives_by_first": "lives (first)"}


class Phase(enum.IntEnum):
    WAITING = 0
    PREFILL = 1
    DECODE = 2
    PREEMPTED = 3
    WAITING_FOR_KV = 4
    WAITING_FOR_INPUT = 5
    ENDED = 6


class Store:
    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path, timeout=60, check_same_thread=False)  # a rank has a thread
        self._connection.execute("PRAGMA synchronous = NORMAL")
        self.rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        """By table, what the next `write` adds or replaces."""
        self._written = time.monotonic()

    def create(self) -> None:
        # Large rows would waste most of a page each in a table that is its own index.
        shapes = {name: f"({it}){'' if name == 'states' else ' WITHOUT ROWID'}" for name, it in _TABLES.items()}
        tables = [f"CREATE TABLE IF NOT EXISTS {name} {shape}" for name, shape in shapes.items()]
        indexes = [f"CREATE INDEX IF NOT EXISTS {name} ON {columns}" for name, columns in _INDEXES.items()]
        script = ["PRAGMA synchronous = OFF", "BEGIN", *tables, *indexes, "COMMIT", "PRAGMA journal_mode = WAL"]
        self._connection.executescript(";".join(script))

    def clear(self) -> None:
        with self._connection:
            for name in _TABLES:
                self._connection.execute(f"DELETE FROM {name}")

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._written > _SECONDS_A_WRITE

    def write(self, **facts: Any) -> None:
        self.rows["facts"] += [(name, _encode(value)) for name, value in facts.items()]
        with self._connection:
            while self.rows:
                name, rows = self.rows.popitem()
                if rows:
                    marks = ", ".join("?" * len(rows[0]))
                    self._connection.executemany(f"INSERT OR REPLACE INTO {name} VALUES ({marks})", rows)
        self._written = time.monotonic()

    def select(self, query: str, *values: Any) -> sqlite3.Cursor:
        return self._connection.execute(f"SELECT {query}", values)

    def facts(self) -> dict[str, Any]:
        return {name: _decode(name, value) for name, value in self.select("* FROM facts")}

    def close(self) -> None:
        self._connection.close()


def _encode(fact: Any) -> bytes:
    return bytes(msgpack.packb(fact, default=vars, unicode_errors="backslashreplace"))


def _decode(name: str, data: bytes) -> Any:
    fact = msgspec.msgpack.decode(data, type=_RECORDS.get(name, Any))
    return Result.from_json(fact) if name == "result" else fact


class Holdings:
    """Writes down who holds which KV block from when to when."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._since: dict[LifeKey, dict[int, int]] = {}
        self._holders: dict[int, int] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    def add(self, step: int, life: LifeKey, blocks: Collection[int]) -> None:
        since = self._since.setdefault(life, {})
        for block in blocks:
            if block not in since:
                since[block], self._holders[block] = step, self._holders.get(block, 0) + 1
                self._store.rows["holdings"].append((block, step, *life, OPEN))

    def keep(self, step: int, life: LifeKey, blocks: Collection[int]) -> None:
        """Record that the request has freed all its blocks but these."""
        since = self._since.get(life, {})
        for block in since.keys() - blocks:
            self._store.rows["holdings"].append((block, since.pop(block), *life, step))
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
        if not since:
            self._since.pop(life, None)
