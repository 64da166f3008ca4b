"""The base of our wrappers around vLLM's two model runners: feed them batches, and supply their tokens and drafts."""

import copy
import dataclasses
import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.sequence import IntermediateTensors

from vllm_trace.engine.interface import Allowed, Duty, Inherited, KvGroup, ModelInput, Sampling, anything
from vllm_trace.engine.standins.link import Link, ours, replaced
from vllm_trace.engine.worker import embeddings, ranks
from vllm_trace.engine.worker.config import Parts, for_one_worker
from vllm_trace.engine.worker.duties import Report
from vllm_trace.engine.worker.kernels.launch import Kernel
from vllm_trace.engine.worker.model import Model
from vllm_trace.engine.worker.order import clocks, tensors
from vllm_trace.engine.worker.order.operations import running_as
from vllm_trace.engine.worker.sampler.base import FollowedSampler
from vllm_trace.traces.events import Fields

HiddenStates = dict[str, ranks.Sent]


class Setting(NamedTuple):
    """What all of an engine's workers are built from."""

    core: Any
    link: Link
    groups: tuple[KvGroup, ...]
    facts: Fields
    parts: Parts
    is_made_up: bool
    """The run is a scenario."""


@dataclasses.dataclass
class Process:
    """What a real worker would have to itself."""

    group: Any
    """Its place in the pipeline, as a GroupCoordinator."""
    host: clocks.Host
    report: Report
    tables: list[Any] = dataclasses.field(default_factory=list)
    """The tensors that its kernels reach by their address."""

    def running(self, thread: clocks.Host | None = None) -> "_Running":
        return _Running(self, thread or self.host)


class _Running(running_as):
    def __init__(self, process: Process, thread: clocks.Host) -> None:
        super().__init__(thread)
        self._process = process

    def __enter__(self) -> None:
        Kernel.tables = self._process.tables
        ranks.join(self._process.group)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        ranks.join(None)


class Worker(ABC):
    sampler: FollowedSampler
    drops_drafts = picks_graphs_by_shape = spares_broadcasts = False

    def __init__(self, setting: Setting, process: Process) -> None:
        core, self._link, groups, self._facts, self._parts, self._is_made_up = setting
        self._has_a_connector = core.scheduler.connector is not None
        self.process, kv_cache_config = process, core.scheduler.kv_cache_config
        state_block_size = next((it.block_size for it in groups if not it.positional), None)
        self.config = for_one_worker(core.vllm_config, state_block_size, self._parts)
        self._payloads = embeddings.Payloads(core.scheduler.requests)
        self._batch = 0
        self.inherited: dict[str, Inherited] = {}
        """The requests of a checkpoint that the runner has not met yet."""
        self._allowed: Allowed = anything
        self.given: ModelInput | None = None
        """What the model got in the latest batch, if it ran."""
        self._chosen: list[list[int]] | None = None
        self._next_positions: list[int] = []
        self.proposed: dict[str, list[int]] = {}
        self._stray_slots: list[int] = []
        self._dummy_faults: dict[str, str] = {}
        # Older releases ask the registry, and newer ones the config.
        sees = replaced(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", lambda *args: self._parts.encoder)
        with set_current_vllm_config(self.config), sees, process.running():
            self.model = Model(self.config, kv_cache_config, groups, self._facts)
            self.model.checks_metadata = self._is_made_up
            self.runner = self._build(kv_cache_config)
            clocks.synchronize()

    def _give_a_lora_manager(self, runner: Any) -> None:
        if self.config.lora_config is not None:
            from vllm_trace.engine.worker.adapters import AdapterManager  # few runs need vLLM's LoRA modules

            self.model.adapters = AdapterManager(self.config.lora_config.max_loras, self.process.report)
            runner.lora_manager, runner.load_lora_model = self.model.adapters, lambda model, *args: model

    @property
    def _drafter_sees_images(self) -> bool:
        """That is up to the draft model, which no recording describes."""
        return bool(self._parts.encoder and self._facts.get("drafter_sees_images"))

    @abstractmethod
    def _build(self, kv_cache_config: Any) -> Any:
        """vLLM's runner, ready for its first batch."""

    @abstractmethod
    def _rows(self) -> list[str]:
        """The ids of the batch that the model has just run on, in the order of its rows."""

    @abstractmethod
    def _details(self, request_id: str, tokens: slice) -> dict[str, Any]:
        """The worker's view of a request, with those of its output tokens. Empty if it has none."""

    @property
    @abstractmethod
    def held(self) -> Collection[str]:
        """The ids that it keeps state for."""

    @property
    @abstractmethod
    def cached_images(self) -> Collection[str]:
        """The identifiers in its encoder cache."""

    @property
    def held_embeddings(self) -> Collection[str]:
        """The ids whose prompt embeddings it holds, if it is a runner that frees them after the prefill."""
        return ()

    def view_of(self, request_id: str, tokens: slice) -> dict[str, Any]:
        """With Mamba state, also the slot in each group that the latest batch started from, and what that held."""
        view, given = self._details(request_id, tokens), self.given
        if view and self.model.state_tensors:
            place = given.starts[given.req_ids.index(request_id)] if given and request_id in given.req_ids else None
            reads = [it for group in (given.states if given else {}).values() for it in group if it.place == place]
            view["state_slots"] = [it.block for it in reads]
            view["tokens_in_the_state"] = [it.state.length if it.state else 0 for it in reads]
        return view

    def execute(self, batch: int, scheduler_output: Any, sent: HiddenStates | None) -> tuple[Any, HiddenStates | None]:
        """Takes what the stage before has sent. Returns the runner's output, and what it sends to the next stage."""
        self._batch = self.model.batch = batch
        if not self._facts["shares_objects"]:
            scheduler_output = pickle.loads(pickle.dumps(scheduler_output))
        if self.inherited:
            scheduler_output = self._introducing(scheduler_output)
        scheduler_output = self._payloads.put_into(scheduler_output)
        self.sampler.begin(scheduler_output)
        if self.model.adapters is not None:
            self.model.adapters.serves_requests = True
        self.model.has_sampler, self._chosen = self.sampler.is_on, None
        with self.process.running():
            received = sent and IntermediateTensors({name: it.received() for name, it in sent.items()})
            output, sent = self._execute(scheduler_output, received), None
            if isinstance(output, IntermediateTensors):
                sent = {name: ranks.Sent.of(it) for name, it in output.tensors.items()}
                output = None
            with tensors.unobserved():
                self._note_input()
            return self._pooled(output), sent

    def _pooled(self, output: Any) -> Any:
        return output

    def call(self, method: str) -> Any:
        with self.process.running():
            return getattr(self.runner, method)()

    def execute_dummy(self) -> None:
        """As a worker does for a data-parallel rank that has nothing to run."""
        drafter, self.given = self.config.speculative_config, None
        with self.process.running():
            self._run_a_dummy(1 + (drafter.num_speculative_tokens if drafter else 0), uniform_decode=True)

    def _run_a_dummy(self, num_tokens: int, **how: Any) -> None:
        self.model.batch = 0
        if self.model.adapters is not None:
            self.model.adapters.serves_requests = False
        self.runner._dummy_run(num_tokens, **how)
        with tensors.unobserved():
            self._stray_slots += self.model.slots_written()
            faults = self.model.metadata_faults(None)
        self._dummy_faults |= {f"a dummy batch's {name}": it for name, it in faults.items()}
        self.model.forget()

    def note_output(self, batch: int, output: Any, given: ModelInput | None) -> None:  # noqa: B027 (few runs need it)
        """A ModelRunnerOutput of this stage, before the engine gets it."""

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
                self.proposed = {**self.proposed, request_id: own}
                self._introduce(request, cached, row, own)
        return batch

    @abstractmethod
    def _introduce(self, request: Inherited, cached: Any, row: int, drafts: list[int]) -> None:
        """Give the runner its state for this row of a batch's CachedRequestData."""

    @abstractmethod
    def _execute(self, scheduler_output: Any, intermediate_tensors: Any) -> Any:
        """Call the runner's `execute_model`."""

    @ours
    def _note_input(self) -> None:
        self.given = self.model.take_input(self._rows()) if self.model.has_run else None
        if self.given is not None:
            self.given.proposed, self.given.may_drop_drafts = self.proposed, self.drops_drafts
            self.given.picks_graphs_by_shape = self.picks_graphs_by_shape
            self.given.held_embeddings = self.held_embeddings
            if self._stray_slots:
                self.given.stray_slots["a dummy batch"], self._stray_slots = self._stray_slots, []
            self.given.metadata_faults |= self._dummy_faults
            if self.config.lora_config is not None:
                self.given.adapters = mapping = self.runner.lora_manager.mapping
                if any(mapping.tokens) and self.model.lacks_adapter_kernels:
                    message = f"batch {self._batch} runs in a graph that was captured with no adapter active"
                    self.process.report(Duty.GRAPH_ADAPTERS, "", message)

    def sample(self, grammar_output: Any, allowed: Allowed | None) -> Any:
        self._allowed = allowed or anything
        with self.sampler.sampling(self._allowed) as view, self.process.running():
            output = self.runner.sample_tokens(self._as_wide_as_the_vocabulary(grammar_output))
        if self.given is not None and output is not None:
            self.given.sampler = view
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
        return self.given.req_ids if self.given else []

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
        with tensors.unobserved():
            chosen = torch.tensor(padded, dtype=dtype)
        tensors.launch([], results=[chosen])
        return chosen, list(map(len, tokens))

    def _as_sampled(self, counts: list[int]) -> list[Sampling]:
        given, places = self.given, self.model.sampled_from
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
        assert self.given is not None
        ids = self.given.req_ids
        drafts = self._link.world.propose(self._batch, dict(zip(ids, self._next_positions, strict=True)))
        if width is not None:
            drafts = [([max(token, 0) for token in it] + [0] * width)[:width] for it in drafts]
        kept = {it: self.proposed[it] for it in self.proposed.keys() - ids if it in self.held}
        self.proposed = kept | dict(zip(ids, drafts, strict=True))
        return [list(it) for it in drafts]

    @ours
    def note_images_for_the_drafter(self, inputs: tuple[Any, Any] | None) -> None:
        if self.given is not None and self._drafter_sees_images:
            with tensors.unobserved():
                self.given.embedded_for_the_drafter = embeddings.placed(*inputs or ((), None))
