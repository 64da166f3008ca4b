"""The shared memory of OffloadingConnector's CPU tier, and the files of the tier below it. Nothing is written.

A read or a write blocks its thread until it lands or fails. A read fails because its files have gone.
"""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

from vllm_trace.engine.connectors.outside.machine import Gpu, Machine
from vllm_trace.engine.interface import Replayed
from vllm_trace.engine.standins.link import nothing
from vllm_trace.traces.scenario.schema import LOADS, SAVES


class DiskError(Replayed, OSError):
    pass


def shared_memory(file: int, size: int, **options: Any) -> mmap.mmap:
    """The scheduler and the worker get the same addresses, which then name the same pages."""
    machine = Machine.active
    machine.shared_memory = machine.shared_memory or mmap.mmap(-1, size)
    return machine.shared_memory


def exists(path: str) -> bool:
    return path in Machine.active.files or path.endswith(".json")  # so the tier does not write its config


def _pages(machine: Machine, offset: int, size: int) -> list[int]:
    assert machine.shared_memory is not None
    start = ctypes.addressof(ctypes.c_char.from_buffer(machine.shared_memory))
    return Gpu.active.memory.host_pages(start + offset, size)


def store(paths: Sequence[str], view: Any, offsets: Sequence[int], size: int, *direct: bool) -> int:
    """A file that exists is left as it is. Returns how many were written."""
    machine = Machine.active
    chunks = {it: _pages(machine, at, size) for it, at in zip(paths, offsets, strict=True) if it not in machine.files}
    files = {path: [machine.host_pages.new() for _ in pages] for path, pages in chunks.items()}
    pairs = [it for path in chunks for it in zip(chunks[path], files[path], strict=True)]
    if not Gpu.active.copy_and_wait(pairs, SAVES):
        raise DiskError("the disk is full")
    machine.files = files | machine.files
    return len(files)


def load(paths: Sequence[str], view: Any, offsets: Sequence[int], size: int, *direct: bool) -> None:
    machine = Machine.active
    if not all(it in machine.files for it in paths):
        raise DiskError("no such file")
    chunks = [(machine.files[it], _pages(machine, at, size)) for it, at in zip(paths, offsets, strict=True)]
    if not Gpu.active.copy_and_wait([pair for it in chunks for pair in zip(*it, strict=True)], LOADS):
        machine.files = {path: it for path, it in machine.files.items() if path not in paths}
        raise DiskError("no such file")


OF_OS = {**dict.fromkeys(["ftruncate", "close", "unlink", "makedirs"], nothing), "open": lambda *args: -1}
BY_NAME = {
    "batch_store_block": store,
    "batch_load_block": load,
    "store_block": lambda path, view, offset, *more: store([path], view, [offset], *more),
    "load_block": lambda path, view, offset, *more: load([path], view, [offset], *more),
    "probe_o_direct": lambda directory: False,
    "_HAS_BATCH_LOOKUP_C": False,
    **dict.fromkeys(["check_shm_free_space", "pin_mmap_region"], nothing),
}
