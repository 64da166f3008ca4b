"""Keep a baseline's runs on disk. `git bisect run`, and each turn of edit-and-replay, need the same ones again.

A run is a function of the engine, the job, the input's bytes and this package's code, and is stored under their hash.
It is stored as msgpack of our own records, which are rebuilt from a list of classes: nothing is unpickled.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack

from vllm_trace.engine import records
from vllm_trace.engine.kit import source_files
from vllm_trace.engine.provision import cache
from vllm_trace.replayer import books, grammars, guided, jobs, model, parting, plan, race, results, states
from vllm_trace.replayer.jobs import Job, Recording, Run
from vllm_trace.replayer.watchdog import LIMIT
from vllm_trace.traces import events, raised, scenario, workload

_MOST_BYTES = 200 * 2**20
_HOMES = (
    books,
    events,
    grammars,
    guided,
    jobs,
    model,
    parting,
    plan,
    race,
    raised,
    records,
    results,
    scenario,
    states,
    workload,
)
_RECORDS = {
    f"{cls.__module__}.{cls.__name__}": cls
    for module in _HOMES
    for cls in vars(module).values()
    if isinstance(cls, type) and cls.__module__ == module.__name__
}


def remembered(engine: str, job: Job, compute: Callable[[], Run]) -> Run:
    path = cache.root() / cache.BASELINES / _key(engine, job)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        stored: Run = _decode(msgpack.unpackb(path.read_bytes(), strict_map_key=False, use_list=False))
        path.touch()
        return stored
    run = compute()
    with contextlib.suppress(OSError):  # a cache that is only read works too
        path.parent.mkdir(mode=0o700, exist_ok=True)  # a run holds its trace's tokens
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(msgpack.packb(_encode(run)))
        draft.replace(path)
        _prune(path.parent)
    return run


def _key(engine: str, job: Job) -> str:
    digest = hashlib.sha256(msgpack.packb([_own_code(), engine, os.environ.get(LIMIT), _encode(job)]))
    if isinstance(job.input, Recording):
        trace = Path(job.input.path)
        for file in [trace] if trace.is_file() else sorted(trace.rglob("*")):
            with contextlib.suppress(OSError), file.open("rb") as data:
                digest.update(os.fsencode(file) + hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()


@functools.cache
def _own_code() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_files())).hexdigest()


def _prune(folder: Path) -> None:
    total = 0
    for stat, path in sorted(((it.stat(), it) for it in folder.iterdir()), key=lambda it: -it[0].st_mtime):
        total += stat.st_size
        if total > _MOST_BYTES:
            path.unlink()


def _encode(value: Any) -> Any:
    """A container or a record becomes a list: the name of its type, then its parts."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name in _RECORDS:
        if dataclasses.is_dataclass(value):
            return [name, *(_encode(getattr(value, it.name)) for it in dataclasses.fields(value))]
        return [name, *map(_encode, value.args if isinstance(value, BaseException) else value)]
    if isinstance(value, dict):
        return ["dict", *([_encode(key), _encode(item)] for key, item in value.items())]
    if isinstance(value, frozenset):
        return ["frozenset", *sorted(map(_encode, value), key=repr)]
    if isinstance(value, range):
        return ["range", value.start, value.stop]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_encode, value)]
    return value if isinstance(value, bool | int | float | str | bytes | None) else ["unknown", repr(value)]


def _decode(data: Any) -> Any:
    if not isinstance(data, tuple):
        return data
    name, *parts = data
    if name == "dict":
        return {_decode(key): _decode(item) for key, item in parts}
    containers: dict[str, Any] = {"list": list, "tuple": tuple, "frozenset": frozenset}
    if name in containers:
        return containers[name](map(_decode, parts))
    return _RECORDS[name](*map(_decode, parts))
