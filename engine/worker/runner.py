"""The base of our wrappers around vLLM's two model runners: feed them batches, and supply their tokens and drafts."""

import copy
import dataclasses
import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_trace.engine.interface import Allowed, Inherited, KvGroup, ModelInput, Sampling, anything
from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.engine.worker import device
from vllm_trace.engine.worker.config import for_one_worker, replays_graphs
from vllm_trace.engine.worker.model import Model
from vllm_trace.engine.worker.sampler.base import FollowedSampler
from vllm_trace.traces.events import Fields


class Worker(ABC):
    sampler: FollowedSampler
    has_graphs = False
    """Whether this runner's CUDA graphs can be replayed."""

    def __init__(self, core: Any, link: Link, groups: tuple[KvGroup, ...], facts: Fields) -> None:
        device.install()
        self.facts, self._link, config = facts, link, core.vllm_config
        state_block_size = next((it.block_size for it in groups if not it.positional), None)
        self.config = for_one_worker(config, state_block_size, with_graphs=self.has_graphs and replays_graphs(config))
        self.model = Model(self.config, core.scheduler.kv_cache_config, groups, facts)
        self.on_input: Callable[[int, ModelInput], None] = lambda batch, given: None
        self.failure: Exception | None = None
        self._batch = 0
        self.inherited: dict[str, Inherited] = {}
        """The requests of a checkpoint that the runner has not met yet."""
        self._allowed: Allowed = anything
        self._input: ModelInput | None = None
        self._chosen: list[list[int]] | None = None
        self._next_positions: list[int] = []
        self._proposed: dict[str, list[int]] = {}
        self._stray_slots: list[int] = []
        self._dummy_faults: dict[str, str] = {}
        with set_current_vllm_config(self.config):
            self.runner = self._build(core.scheduler.kv_cache_config)

    @abstractmethod
    def _build(self, kv_cache_config: Any) -> Any:
        """vLLM's runner, ready for its first batch."""

    @abstractmethod
    def _rows(self) -> list[str]:
        """The ids of the batch that the model has just run on, in the order of its rows."""

    @abstractmethod
    def details(self, request_id: str, tokens: slice) -> dict[str, Any]:
        """The worker's view of a request, with those of its output tokens. Empty if it has none."""

    @property
    @abstractmethod
    def held(self) -> Any:
        """The ids that it keeps state for."""

    def execute(self, batch: int, scheduler_output: Any) -> Any:
        self._batch = self.model.batch = batch
        if not self.facts["shares_objects"]:
            scheduler_output = pickle.loads(pickle.dumps(scheduler_output))
        if self.inherited:
            scheduler_output = self._introducing(scheduler_output)
        self.sampler.begin(scheduler_output)
        self.model.has_sampler, self._chosen = self.sampler.is_on, None
        return self._resolved(self._execute(scheduler_output))

    def execute_dummy(self) -> None:
        """As a worker does for a data-parallel rank that has nothing to run."""
        drafter, self._input = self.config.speculative_config, None
        self.model.batch = 0
        self.runner._dummy_run(1 + (drafter.num_speculative_tokens if drafter else 0), uniform_decode=True)
        self._stray_slots += self.model.slots_written()
        self._dummy_faults |= {f"a dummy batch's {name}": it for name, it in self.model.metadata_faults(None).items()}
        self.model.forget()

    @property
    def has_drafts(self) -> bool:
        return self.failure is None and (self._batch > 0 or not self.inherited)

    @ours
    def _introducing(self, scheduler_output: Any) -> Any:
        """A copy of the batch, as it would be for a runner that has all that these requests had got by now."""
        batch = copy.copy(scheduler_output)
        cached = batch.scheduled_cached_reqs = copy.copy(batch.scheduled_cached_reqs)
        cached.num_computed_tokens = list(cached.num_computed_tokens)
        cached.num_output_tokens = list(cached.num_output_tokens)
        drafts = batch.scheduled_spec_decode_tokens = dict(batch.scheduled_spec_decode_tokens)
        for request_id in (*batch.finished_req_ids, *(it.req_id for it in batch.scheduled_new_reqs)):
            self.inherited.pop(request_id, None)
        for row, request_id in enumerate(cached.req_ids):
            if (request := self.inherited.pop(request_id, None)) is not None:
                tokens = request.tokens
                cached.num_computed_tokens[row] = min(cached.num_computed_tokens[row], len(tokens) - 1)
                cached.num_output_tokens[row] = len(tokens) - request.num_prompt_tokens
                if min(own := drafts.get(request_id, []), default=0) < 0:  # they were still on the device
                    known = self._link.world.propose(self._batch - 1, {request_id: len(tokens)})[0]
                    own = drafts[request_id] = (known + [0] * len(own))[: len(own)]
                self._proposed = {**self._proposed, request_id: own}
                self._introduce(request, cached, row, own)
        return batch

    @abstractmethod
    def _introduce(self, request: Inherited, cached: Any, row: int, drafts: list[int]) -> None:
        """Give the runner its state for this row of a batch's CachedRequestData."""

    def _execute(self, scheduler_output: Any) -> Any:
        output = self.runner.execute_model(scheduler_output)
        self._note_input()
        return output

    @ours
    def _note_input(self) -> None:
        self._input = self.model.take_input(self._rows()) if self.model.has_run else None
        if self._input is not None:
            self._input.proposed = self._proposed
            if self._stray_slots:
                self._input.stray_slots["a dummy batch"], self._stray_slots = self._stray_slots, []
            self._input.metadata_faults |= self._dummy_faults
            self.on_input(self._batch, self._input)

    def sample(self, grammar_output: Any, allowed: Allowed | None) -> Any:
        self._allowed = allowed or anything
        with self.sampler.sampling(self._allowed) as view:
            output = self._resolved(self.runner.sample_tokens(self._as_wide_as_the_vocabulary(grammar_output)))
        if self._input is not None and output is not None:
            self.sampler.note_output(output)
            self._input.sampler = view
        return output

    @ours
    def _as_wide_as_the_vocabulary(self, grammar_output: Any) -> Any:
        """A recording has no grammars. Their stand-ins allow everything, and say so in one word."""
        masks, words = getattr(grammar_output, "grammar_bitmask", None), -(-self.sampler.vocab_size // 32)
        if masks is None or masks.shape[1] > 1 or not self.sampler.is_on:
            return grammar_output
        return dataclasses.replace(grammar_output, grammar_bitmask=np.repeat(masks, words, axis=1))

    @property
    def row_ids(self) -> list[str]:
        return self._input.req_ids if self._input else []

    def _resolved(self, output: Any) -> Any:
        return output.get_output() if isinstance(output, AsyncModelRunnerOutput) else output

    @ours
    def choose(
        self, counts: list[int], width: int, dtype: Any, drafts: list[list[int]] | None = None
    ) -> tuple[Any, list[int]]:
        """The sampler's choice for rows with so many logits each: a padded tensor of tokens, and their numbers.

        It is made once for a batch. `drafts` are those that vLLM's sampler verifies, if that runs.
        """
        if self._chosen is None:
            rows = self._as_sampled(counts)
            if drafts is None:
                rows = self._verifiable(rows)
            else:
                rows = [row._replace(drafts=own) for row, own in zip(rows, drafts, strict=True)]
            self._chosen = self._link.world.sample(self._batch, rows, self._allowed)
            self._next_positions = [row.position + len(it) for row, it in zip(rows, self._chosen, strict=True)]
        tokens = self._chosen
        padded = tokens if width == 1 else [it + [-1] * (width - len(it)) for it in tokens]
        return torch.tensor(padded, dtype=dtype), list(map(len, tokens))

    def _as_sampled(self, counts: list[int]) -> list[Sampling]:
        given, places = self._input, self.model.sampled_from
        assert given is not None and places is not None
        given.sampled_from, ids, positions = places, given.ids, given.positions
        if len(places) == len(counts):
            return [Sampling(it, positions[place] + 1, []) for it, place in zip(given.req_ids, places, strict=True)]
        ends = zip(given.req_ids, itertools.pairwise(itertools.accumulate(counts, initial=0)), strict=True)
        return [Sampling(it, positions[places[a]] + 1, [ids[n] for n in places[a + 1 : b]]) for it, (a, b) in ends]

    def _verifiable(self, rows: list[Sampling]) -> list[Sampling]:
        return rows

    @ours
    def propose(self, width: int | None) -> list[list[int]]:
        """The drafter's choice for the rows just sampled. With a width, each has exactly so many."""
        assert self._input is not None
        ids = self._input.req_ids
        drafts = self._link.world.propose(self._batch, dict(zip(ids, self._next_positions, strict=True)))
        if width is not None:
            drafts = [([max(token, 0) for token in it] + [0] * width)[:width] for it in drafts]
        kept = {it: self._proposed[it] for it in self._proposed.keys() - ids if it in self.held}
        self._proposed = kept | dict(zip(ids, drafts, strict=True))
        return [list(it) for it in drafts]
