"""A recurrent layer whose states say which token they last absorbed."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker import mamba_utils as runners_utils

from vllm_trace.engine.interface import StateMark, StateRead
from vllm_trace.engine.state_groups import checkpoint_alignment, state_spec
from vllm_trace.engine.worker.mamba.sequences import Run, runs_in

COPY_FUNCTIONS = mamba_utils.get_conv_copy_spec, mamba_utils.get_temporal_copy_spec


class StateLayer(MambaBase):
    """Its convolution looks one token back, so its window has a place for that token and one for each draft."""

    def __init__(self, group: Any, block_size: int, num_blocks: int, num_drafts: int) -> None:
        self._spec, self._alignment = state_spec(group), checkpoint_alignment(group)
        self._block_size = block_size
        is_dim_first = getattr(mamba_utils, "is_conv_state_dim_first", bool)()
        window = (1, 1 + num_drafts) if is_dim_first else (1 + num_drafts, 1)
        self.tensors = tuple(torch.zeros(num_blocks, *shape, dtype=torch.int64) for shape in (window, (1,)))
        self._windows, self._states = (it.numpy().reshape(num_blocks, -1) for it in self.tensors)
        self.kv_cache = [self.tensors] if _has_virtual_engines() else self.tensors

    @property
    def mamba_type(self) -> Any:
        return self._spec.mamba_type

    def get_state_shape(self) -> Any:
        return self._spec.shapes

    def get_state_dtype(self) -> Any:
        return self._spec.dtypes

    def get_cache_checkpoint_alignment(self) -> Any:
        return self._alignment

    def run(self, metadata: Any, batch: int, positions: Sequence[int]) -> Iterator[StateRead]:
        """As the kernels would. All rows read before any writes, and padding and the null block are skipped."""
        runs = [it for it in runs_in(metadata, self._block_size) if it.places and it.slots[0] > 0]
        yield from map(self._read, runs)
        for run in runs:
            for count, slot in (it for it in run.checkpoints if it[0] and it[1] > 0):
                self._write([slot], run.places[count - 1 : count], batch, positions)
            self._write(run.slots, run.places[-1:] if run.accepted is None else run.places, batch, positions)

    def _write(self, slots: list[int], places: Sequence[int], batch: int, positions: Sequence[int]) -> None:
        """The state after each of these tokens goes to a slot of its own, and the window stays in the first."""
        for number, (slot, place) in enumerate(zip(slots, places, strict=False)):
            mark = self._windows[slots[0], number] = StateMark(batch, place, positions[place] + 1).packed()
            if slot > 0:
                self._states[slot] = mark

    def _read(self, run: Run) -> StateRead:
        offset = max((run.accepted or 1) - 1, 0)
        if not run.has_a_state or offset >= len(run.slots):
            return StateRead(run.places[0], len(run.places), run.slots[0], None, None)
        slots = run.slots if run.source is None else [run.source]
        slot = slots[offset]
        marks = self._states[slot, 0], self._windows[slots[0], offset]
        return StateRead(run.places[0], len(run.places), slot, *(StateMark.unpacked(int(it)) for it in marks))

    def fill(self, blocks: list[int], mark: StateMark | None) -> None:
        self._windows[blocks] = self._states[blocks] = mark.packed() if mark else 0

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._windows[targets], self._states[targets] = self._windows[sources], self._states[sources]


@functools.cache
def _has_virtual_engines() -> bool:
    """Early releases keep a list of caches in each layer, one for each stage of a pipeline."""
    return "attention.kv_cache[0]" in inspect.getsource(runners_utils)
