"""Build the viewer's index of a run: read the recording for the timeline, and replay it for the requests' states."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from vllm_trace.engine.provision import cache, releases
from vllm_trace.replayer.compare.outcomes import unknown
from vllm_trace.replayer.journal.changes import State
from vllm_trace.replayer.journal.lanes import Indexer
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.replayer.journal.store import LANES, Store
from vllm_trace.replayer.journal.subject import SAVED_RUN, Subject
from vllm_trace.replayer.results import Result
from vllm_trace.traces.errors import CannotJudge, TraceError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.inputs import open_input

_QUICK_STEPS = 2000

Replay = Callable[[Subject, Path, Path | None], Result]
"""Takes the file for the states, and the folder to save the run in."""


def fill(subject: Subject, folder: Path, replay: Replay | None) -> None:
    """Add what the journal in `folder` lacks. A second viewer waits here, and reads what the first one writes."""
    opened = open_input(subject.source, subject.stream)
    name = subject.states_file
    with filelock.FileLock(folder / f"{name}.lock"), contextlib.closing(Store(folder / name)) as store:
        if subject.part is not None and replay is not None:
            _replay(subject, store, folder, None, replay)
        elif isinstance(opened, Trace) and not subject.makes_a_new_run(opened):
            arguments = (folder, opened.path, opened.stream, subject.follows)
            indexing = threading.Thread(target=_index, args=arguments, daemon=True)
            indexing.start()
            if replay is not None:
                _replay(subject, store, folder, None, replay)
            indexing.join()
        elif replay is not None:
            _replay(subject, store, folder, folder / SAVED_RUN, replay)
            if (folder / SAVED_RUN).exists():
                _index(folder, folder / SAVED_RUN, None, False)
    cache.prune(cache.JOURNALS)


def _index(folder: Path, path: Path, stream: str | None, follows: bool) -> None:
    with contextlib.closing(Store(folder / LANES)) as store:
        try:
            if not store.facts().get("done"):
                Indexer(store).run(Trace(path, stream), follows=follows)
        except Exception as error:  # an edited trace can hold anything
            store.rows.clear()
            store.write(done=True, truncated=f"The timeline ends early: {type(error).__name__}: {error}")


def _replay(subject: Subject, store: Store, folder: Path, output: Path | None, replay: Replay) -> None:
    if store.facts().get("done"):
        return
    store.clear()
    if output is not None:
        shutil.rmtree(output, ignore_errors=True)
    try:
        result = replay(subject, folder / subject.states_file, output)
    except TraceError as error:
        result = unknown(None, error)
    except Exception as error:
        result = unknown(None, TraceError(f"vllm-trace itself failed with {type(error).__name__}: {error}."))
    # An engine that could not be had may be there next time.
    store.write(result=result, done=bool(result.steps or result.failure))


@contextlib.contextmanager
def filled(subject: Subject, replay: Replay, step: int | None = None) -> Iterator[Journal]:
    """Yield the journal once it is filled: wholly, or with `step` at least around that step."""
    with contextlib.closing(Journal(subject)) as journal:
        if not journal.is_whole and not (step and journal.part_for(step)):
            fill(subject, journal.folder, replay)
            journal.refresh()
        if step and (part := journal.part_for(step)):
            fill(part, journal.folder, replay)
            journal.refresh()
        yield journal


def is_quick(subject: Subject) -> bool:
    """Whether the run's journal is complete, or takes seconds and no network to fill."""
    with contextlib.closing(Journal(subject)) as journal:
        release = journal.trace.vllm.partition("+")[0] if journal.trace else None
        has_engine = any(entry.name == release for entry in releases.cached())
        is_short = journal.last_step - journal.first_step < _QUICK_STEPS and not journal.is_recording
        return journal.is_whole or (has_engine and is_short)


@dataclass(frozen=True)
class States:
    step: int
    requests: dict[str, State]


def states_in(journal: Journal, step: int | None, request: str | None) -> list[States]:
    """Every request after one step, or one request after each step that changes it."""
    if not journal.has_state(min(step or journal.replayed.get("since", 1), journal.last_step)):
        raise CannotJudge(journal.result.reason if journal.result else "the trace holds no step.")
    if request is None:
        return [States(step or 0, {life[0]: state for life, state in journal.held_after(step or 0).items()})]
    lives = [(request, n) for n in range(journal.life_of(request, journal.last_step)[1] + 1)]
    latest = {at: after for life in lives for at, _, after in journal.changes(life)}
    return [States(at, {request: state}) for at, state in sorted(latest.items())]
