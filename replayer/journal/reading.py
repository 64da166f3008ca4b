"""Answer the viewer's queries about a run from its trace and its SQLite index, both of which may still be growing."""

import bisect
import contextlib
import functools
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_trace.replayer.failure import Failure, Finding
from vllm_trace.replayer.journal.changes import Chunk, State
from vllm_trace.replayer.journal.checksums import COUNTS, first_in_outputs, first_in_states
from vllm_trace.replayer.journal.store import BUCKET, LANES, OPEN, STATES, Store
from vllm_trace.replayer.journal.subject import SAVED_RUN, Subject, journal_folder
from vllm_trace.replayer.results import Result
from vllm_trace.traces import events as ev
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.format.seek import Steps
from vllm_trace.traces.inputs import open_input
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import LifeKey


class Lane(NamedTuple):
    serial: int
    """Requests are numbered in the order of their submits."""
    id: str
    n: int
    client_id: str | None
    first: int
    last: int

    @property
    def life(self) -> LifeKey:
        return self.id, self.n


class Holding(NamedTuple):
    life: LifeKey
    first: int
    freed: int | None


class Journal:
    def __init__(self, subject: Subject, *, replays: bool = True) -> None:
        """Without `replays`, only the recording is read in the background."""
        self.subject, self.replays = subject, replays
        self._stack = contextlib.ExitStack()
        opened = self._opened = open_input(subject.source, subject.stream)
        subject.check()
        self.folder = self._stack.enter_context(journal_folder(subject, opened))
        self._lanes = self._stack.enter_context(contextlib.closing(Store(self.folder / LANES)))
        self._states = self._stack.enter_context(contextlib.closing(Store(self.folder / STATES)))
        self.trace = opened if isinstance(opened, Trace) and not subject.makes_a_new_run(opened) else None
        self._steps: Steps | None = None
        self._chunk = functools.lru_cache(64)(Chunk.unpack)
        self.is_recording = False
        self.recorded: dict[str, Any] = {}
        self.replayed: dict[str, Any] = {}
        """The facts of the two files, as of `refresh`."""
        self._last_crash: Raised | None = None
        self._origins: list[int] = []
        self._parts: dict[int, tuple[Store, dict[str, Any]]] = {}
        """By their first step, the stretches that were replayed by themselves, with their facts."""
        self._part_replay = self._stack.enter_context(contextlib.ExitStack())
        self._replayed_part: Subject | None = None
        self._is_filling = False
        self.refresh()

    def close(self) -> None:
        self._stack.close()

    def fill_in_the_background(self) -> None:
        self._is_filling = True
        if not self.is_whole:
            self._start(self.subject, self._stack)

    def part_for(self, step: int) -> Subject | None:
        """What to replay for this step's state, if a checkpoint gets there sooner than the main replay."""
        index, replayed = bisect.bisect_right(self._origins, step) - 1, self.replayed
        if len(self._origins) < 2 or index < 0 or self.has_state(step) or self.subject.makes_a_new_run(self._opened):
            return None
        first = self._origins[index]
        if not replayed.get("done") and replayed.get("since", step + 1) <= step and first <= replayed["through"] + 1:
            return None
        if first not in self._parts:
            store = Store(self.folder / replace(self.subject, part=first).states_file)
            self._parts[first] = self._stack.enter_context(contextlib.closing(store)), {}
            store.create()
        return None if self._parts[first][1].get("result") else replace(self.subject, part=first, follows=False)

    def reach(self, step: int) -> None:
        """Start a replay from the checkpoint before this step, if that gives its state sooner."""
        part = self.part_for(step) if self._is_filling and self.replays else None
        if part is not None and part != self._replayed_part:
            self._part_replay.close()
            self._replayed_part = part
            self._start(part, self._part_replay)

    @property
    def is_replaying_a_part(self) -> bool:
        return self._replayed_part is not None and not self._parts[self._replayed_part.part or 0][1].get("result")

    def _start(self, subject: Subject, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, "-P", "-m", "vllm_trace.replayer.journal_process"]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        assert process.stdin is not None
        pickle.dump((subject, self.folder, self.replays), process.stdin)
        process.stdin.flush()
        stack.callback(_stop, process)

    def refresh(self) -> bool:
        """Read the files again. Returns whether anything is new."""
        before = self.recorded, self.replayed, self.last_step, self.is_recording, self._parts
        self._parts = {first: (store, store.facts()) for first, (store, _) in self._parts.items()}
        self.recorded, self.replayed = self._lanes.facts(), self._states.facts()
        if self.trace is None and self.replayed.get("done") and (self.folder / SAVED_RUN).exists():
            self.trace = Trace(self.folder / SAVED_RUN)
        if self.trace is not None and (self._steps is None or self.is_recording):
            self.is_recording = self.trace.is_recording
            self._origins = [it.steps_before + 1 for it in self.trace.origins()]
            if self._steps is None:
                self._steps = Steps(self.trace)
            else:
                self._steps.refresh()
            self._last_crash = next((Raised.of(it) for it in self.events(self.last_step) if type(it) is ev.Crash), None)
        return before != (self.recorded, self.replayed, self.last_step, self.is_recording, self._parts)

    # The run as a whole.

    @property
    def is_whole(self) -> bool:
        return bool(self.recorded.get("done") and self.replayed.get("done"))

    @property
    def first_step(self) -> int:
        return self._steps.first if self._steps else 1

    @property
    def last_step(self) -> int:
        return self._steps.last if self._steps else 0

    @property
    def result(self) -> Result | None:
        """The replay's result, once it is over."""
        return self.replayed.get("result")

    @property
    def crash(self) -> Raised | None:
        crash: Raised | None = self.recorded.get("crash") or self._last_crash
        return self.result.failure if self.result and isinstance(self.result.failure, Raised) else crash

    @property
    def failures(self) -> list[Failure]:
        """The findings in step order, then any crash."""
        findings: Iterable[Finding] = self.result.findings if self.result else self.replayed.get("findings", ())
        return [*sorted(findings, key=lambda it: it.step), *filter(None, [self.crash])]

    @property
    def num_blocks(self) -> int:
        config = self.trace.header.get("kv_cache_config", {}) if self.trace else {}
        return int(config.get("fields", {}).get("num_blocks", 1)) - 1

    def has_state(self, step: int) -> bool:
        return self._covering(step) is not None

    def _covering(self, step: int) -> tuple[Store, dict[str, Any]] | None:
        candidates = ((self._states, self.replayed), *self._parts.values())
        return next((it for it in candidates if it[1].get("since", 1) <= step <= it[1].get("through", 0)), None)

    def _in_states(self, life: LifeKey, step: int) -> tuple[Store, LifeKey]:
        """The file with this step's state, and the request's key there: a replay counts an id's uses from its start."""
        store, facts = self._covering(step) or (self._states, self.replayed)
        query = "count(*) FROM lives WHERE id = ? AND last < ?"
        (earlier,) = self._lanes.select(query, life[0], facts.get("since", 1)).fetchone() if life[1] else (0,)
        return store, (life[0], life[1] - earlier)

    def events(self, step: int) -> list[ev.Event]:
        return self._steps.at(step) if self._steps and step <= self.last_step else []

    def loads(self, steps: Iterable[int]) -> dict[int, tuple[int, int]]:
        """After each of these steps, the KV blocks in use and the batches in flight."""
        query = f"step, used_blocks, in_flight FROM steps WHERE step IN ({', '.join(str(int(it)) for it in steps)})"
        return {it[0]: it[1:] for store in (self._lanes, self._states) for it in store.select(query)}

    def first_difference(self, other: "Journal") -> int | None:
        """The first step known so far at which two runs differ: in their outputs, a request's fields or a failure.

        Releases track a request in different ways, so between two, most fields count only if nothing else differs.
        """
        found = [first_in_outputs(self._lanes, other._lanes), first_in_states(self._states, other._states, COUNTS)]
        if self.is_whole and other.is_whole:
            found += [step for step, *_ in self._failure_keys() ^ other._failure_keys()]
            if self.last_step != other.last_step:
                found.append(min(self.last_step, other.last_step) + 1)
        releases = {it.trace.vllm for it in (self, other) if it.trace}
        if len(releases) < 2 or not any(found):
            found.append(first_in_states(self._states, other._states, None))
        return min(filter(None, found), default=None)

    def _failure_keys(self) -> set[tuple[int, str, str | None]]:
        found = self.failures
        return {(max(it.step, 1), it.rule if isinstance(it, Finding) else it.summary, it.request) for it in found}

    # Lives.

    def _select_lanes(self, condition: str, *values: Any) -> list[Lane]:
        return [Lane(*row) for row in self._lanes.select(f"* FROM lives WHERE {condition}", *values)]

    def lane(self, life: LifeKey) -> Lane | None:
        return next(iter(self._select_lanes("id = ? AND n = ?", *life)), None)

    def life_of(self, request_id: str, step: int) -> LifeKey:
        """The last request to have this id by that step."""
        (n,) = self._lanes.select("max(n) FROM lives WHERE id = ? AND +first <= ?", request_id, step).fetchone()
        return request_id, n or 0

    def reused_ids(self, since: int, step: int) -> set[str]:
        return {it.id for it in self._select_lanes("first > ? AND first <= ? AND n > 0", since, step)}

    def search(self, text: str, most: int) -> list[Lane]:
        """The requests whose id, the engine's or the client's, equals the text. Failing that, those that contain it."""
        whole = self._select_lanes("id = ?1 OR client_id = ?1 LIMIT ?2", text, most)
        return whole or self._select_lanes("instr(id, ?1) OR instr(client_id, ?1) LIMIT ?2", text, most)

    def lanes_in(self, steps: range, near: int = 0, most: int = OPEN) -> list[Lane]:
        """The requests that exist within these steps: at most `most` on each side of the serial number `near`."""
        bucket = steps.start // BUCKET
        listed = "serial IN (SELECT serial FROM alive WHERE bucket = ?) AND last >= ?"
        lanes = self._select_lanes(listed, bucket, steps.start)
        low, high = (self._first_submitted_from(step) for step in (bucket * BUCKET, steps.stop))
        born = "serial >= ? AND serial < ? AND last >= ? ORDER BY serial {} LIMIT ?"
        lanes += self._select_lanes(born.format("DESC"), low, min(near, high), steps.start, most)
        lanes += self._select_lanes(born.format("ASC"), max(near, low), high, steps.start, min(most + 1, OPEN))
        lanes.sort()
        middle = bisect.bisect_left(lanes, near, key=lambda lane: lane.serial)
        return lanes[max(middle - most, 0) : middle + most + 1]

    def _first_submitted_from(self, step: int) -> int:
        found = self._lanes.select("serial FROM lives WHERE first >= ? ORDER BY first, serial LIMIT 1", step).fetchone()
        return int(found[0]) if found else OPEN

    def phases(self, serial: int, steps: range) -> list[tuple[int, int, bool]]:
        """The step at which each begins, the phase, and whether a batch is in flight for the request."""
        start = "coalesce((SELECT max(step) FROM phases WHERE serial = ?1 AND step <= ?2), 0)"
        query = f"step, phase, in_flight FROM phases WHERE serial = ?1 AND step >= {start} AND step < ?3 ORDER BY step"
        return self._lanes.select(query, serial, steps.start, steps.stop).fetchall()

    def marks(self, serial: int, steps: range) -> list[tuple[int, str]]:
        query = "step, mark FROM marks WHERE serial = ? AND step >= ? AND step < ? ORDER BY step, number"
        return self._lanes.select(query, serial, steps.start, steps.stop).fetchall()

    def holdings(self, block: int, step: int, most: int) -> list[Holding]:
        """The requests that held a KV block: at most `most` before the step, and as many after it."""
        store = (self._covering(step) or (self._lanes,))[0]
        query = "id, n, first, nullif(last, ?) FROM holdings WHERE block = ? AND first {} ? ORDER BY first {} LIMIT ?"
        before = store.select(query.format("<=", "DESC"), OPEN, block, step, most).fetchall()
        after = store.select(query.format(">", "ASC"), OPEN, block, step, most).fetchall()
        return [Holding((request_id, n), *steps) for request_id, n, *steps in (*reversed(before), *after)]

    # States.

    def state(self, life: LifeKey, step: int) -> State:
        """A request's fields after that step."""
        query = "changes FROM states WHERE id = ? AND n = ? AND first <= ? ORDER BY first DESC LIMIT 1"
        store, own = self._in_states(life, step)
        found = store.select(query, *own, step).fetchone()
        return self._chunk(found[0]).after(step) if found else {}

    def held_after(self, step: int) -> dict[LifeKey, State]:
        """The fields of all requests after that step. It reads the whole index."""
        query = "id, n, changes, max(first) FROM states WHERE first <= ? GROUP BY id, n"
        store = (self._covering(step) or (self._states,))[0]
        states = (((it, n), Chunk.unpack(data).after(step)) for it, n, data, _ in store.select(query, step))
        return {life: state for life, state in states if state}

    def changes(self, life: LifeKey, step: int = 0, way: int = 1) -> Iterator[tuple[int, State, State]]:
        """The steps that change a request after this one, or with `way` -1 before, with both states. Nearest first."""
        start = "coalesce((SELECT max(first) FROM states WHERE id = ?1 AND n = ?2 AND first <= ?3), 0)"
        which = f"first >= {start} ORDER BY first" if way > 0 else "first < ?3 ORDER BY first DESC"
        store, own = self._in_states(life, step)
        for (data,) in store.select(f"changes FROM states WHERE id = ?1 AND n = ?2 AND {which}", *own, step):
            yield from (it for it in list(self._chunk(data).states())[::way] if (it[0] - step) * way > 0)

    def every_chunk(self) -> Iterator[tuple[LifeKey, Chunk]]:
        """All stored states, request by request and in step order. This may be called on another thread."""
        with contextlib.closing(Store(self.folder / STATES)) as store:
            for request_id, n, data in store.select("id, n, changes FROM states ORDER BY id, n, first"):
                yield (request_id, n), Chunk.unpack(data)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.communicate(timeout=5)  # closing its input asks it to end
    except subprocess.TimeoutExpired:
        process.kill()
