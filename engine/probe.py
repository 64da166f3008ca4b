"""Read a running engine's state as plain records. Nothing here changes it."""

import enum
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.engine import EngineCoreOutput

from vllm_trace.engine.connectors.probe import ConnectorProbe
from vllm_trace.engine.interface import KvGroup, Lapse, Limits, Race, RequestState, Sighting
from vllm_trace.engine.prefix_cache import PrefixCache
from vllm_trace.engine.prompts import ImageSpan, Mark, PromptParts
from vllm_trace.engine.replayed_code import is_connector
from vllm_trace.engine.scores import Routed
from vllm_trace.engine.serde.freeze import digest_rows
from vllm_trace.engine.standins.link import ours
from vllm_trace.engine.standins.logprobs import watch_logprobs
from vllm_trace.engine.statistics import Statistics, watch_statistics
from vllm_trace.traces.events import Submit
from vllm_trace.traces.requests import sampling_fields

if TYPE_CHECKING:
    from vllm_trace.engine.grammar import ReferenceGrammar
    from vllm_trace.engine.worker.pipeline import Pipeline

_DEEPEST = 6
_UNCHANGING = ("request_id", "arrival_time", "client_index", "cache_salt")


class Probe:
    def __init__(self, core: Any) -> None:
        self._core, self._scheduler = core, core.scheduler
        self.worker: Pipeline | None = None
        self.connector = ConnectorProbe(core)
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self._managers = core.scheduler.kv_cache_manager.coordinator.single_type_managers
        self._queues = [name for name, it in vars(core.scheduler).items() if isinstance(it, RequestQueue)]
        records = (SchedulerOutput, NewRequestData, CachedRequestData)
        names = [name for record in records for name in record.__dataclass_fields__]
        self.output_fields = frozenset([*names, *EngineCoreOutput.__struct_fields__])
        self.has_loop = hasattr(core, "input_queue")
        self.is_restored = False
        self.is_a_saved_run = False
        self.is_made_up = False
        """The run is a scenario, or the replay of one, and no server's."""
        self.pins: Mapping[int, int] = {}
        """The references that the KV connector holds, by block id."""
        self.free_at_start = self.num_free_blocks
        self.reserved = self.ref_counts().count(0) - self.free_at_start
        """Some models take blocks off the free list at start-up and never count them."""
        config = core.vllm_config
        self.limits = Limits(
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            max_num_seqs=config.scheduler_config.max_num_seqs,
            max_model_len=config.model_config.max_model_len,
            vocab_size=config.model_config.get_vocab_size(),
            num_blocks=len(self._pool.blocks),
            num_speculative_tokens=core.scheduler.num_spec_tokens,
            most_in_flight=core.batch_queue_size,
            pipeline_stages=config.parallel_config.pipeline_parallel_size,
            groups=tuple(map(self._group, self._managers)),
            pooling=config.model_config.runner_type == "pooling",
            autoregressive=not getattr(config.model_config, "is_diffusion", False),
        )
        self.saves_every_state = self.setting("mamba_cache_mode") == "all" and not self.limits.num_speculative_tokens
        """A Mamba state is saved at the end of each block that a chunk fills."""
        self.state_groups = [number for number, it in enumerate(self._managers) if self._keeps_states(it)]
        """The KV cache groups that keep a Mamba state in the block of the last token that it has absorbed."""
        has_checkpoints = any(getattr(it, "has_prefill_checkpoint_blocks", False) for it in self._managers)
        self.hides_states = has_checkpoints and "mamba_prefill_checkpoints" not in self.output_fields
        """The worker saves states to blocks that no SchedulerOutput names."""
        self.token_budget = min(int(core.scheduler.max_num_scheduled_tokens), self.limits.max_num_batched_tokens)
        self.has_own_scheduler = not type(core.scheduler).__module__.startswith("vllm.")
        self.prefix_cache = PrefixCache(core.scheduler)
        self.collects_stats = bool(getattr(core, "collect_stats", getattr(core, "log_stats", False)))

    def setting(self, name: str) -> Any:
        """Of the SchedulerConfig or the CacheConfig. None if this release lacks it."""
        config = self._core.vllm_config
        return getattr(config.scheduler_config, name, getattr(config.cache_config, name, None))

    @property
    def is_predictable(self) -> bool:
        """A scenario from its start, on vLLM's own scheduler. Only then is it known what the engine ought to do."""
        is_special = self.is_restored or self.has_own_scheduler or self._defers_to_other_ranks
        return self.is_made_up and self.limits.autoregressive and not is_special

    @functools.cached_property
    def _defers_to_other_ranks(self) -> bool:
        is_throttled = (self.setting("prefill_schedule_interval") or 1) > 1 or self.setting("enable_prefill_hold")
        return bool(is_throttled and hasattr(self._core, "dp_group"))

    @property
    def is_in_lockstep(self) -> bool:
        return self._core.model_executor.link.rank is not None

    @property
    def frontend(self) -> Any:
        """The `Frontend` of `engine/frontend/`, if the scenario asks for one."""
        return self._core.model_executor.link.frontend

    @property
    def has_connector(self) -> bool:
        return self._scheduler.connector is not None

    @property
    def has_ec_connector(self) -> bool:
        return getattr(self._scheduler, "ec_connector", None) is not None

    @property
    def is_plain(self) -> bool:
        """Predictable, with full attention alone and no KV connector."""
        is_simple = self.layers[0][0] == "FullAttentionManager" and len(self._managers) == 1
        return self.is_predictable and is_simple and not self.has_connector

    @property
    def lookahead(self) -> int:
        """For how many tokens past a request's last the drafter needs slots."""
        return int(self._scheduler.num_lookahead_tokens)

    @property
    def encoder_cache_size(self) -> int:
        return int(self._scheduler.encoder_cache_manager.cache_size)

    @property
    def encoder_budget(self) -> int:
        return int(self._scheduler.max_num_encoder_input_tokens)

    def _keeps_states(self, manager: Any) -> bool:
        """With prefix caching in the mode `align`, in `all` without drafts, or in one block for all of a request."""
        is_mamba = type(manager).__name__ == "MambaManager" and manager.block_pool is self._pool
        is_aligned = getattr(manager, "prefix_caching", getattr(manager, "mamba_cache_mode", None) == "align")
        return is_mamba and (is_aligned or self.saves_every_state or manager.block_size >= self.limits.max_model_len)

    def _group(self, manager: Any) -> KvGroup:
        params = getattr(getattr(manager, "manager_config", None), "params", manager)
        window = getattr(params, "sliding_window", None)
        understood = type(manager).__name__ == ("SlidingWindowManager" if window else "FullAttentionManager")
        # A window that is rebuilt by recomputing it is read before it is whole, by design.
        rebuilt = getattr(params, "bounded_replay", False) or getattr(params, "rebuilt_by_replay", False)
        return KvGroup(manager.block_size, understood and manager.block_pool is self._pool and not rebuilt, window)

    @property
    def layers(self) -> list[tuple[str, int, int | None]]:
        """Each KV cache group's manager, block size and window."""
        pairs = zip(self._managers, self.limits.groups, strict=True)
        return [(type(manager).__name__, group.block_size, group.window) for manager, group in pairs]

    @property
    def has_work(self) -> bool:
        try:
            return bool(self._scheduler.has_requests() or self._core.batch_queue)
        except Exception:
            return True  # the engine asks the same in its next turn, and the crash is then its own

    @property
    def paused(self) -> bool:
        return bool(self._core.is_scheduler_paused())

    @property
    def asleep(self) -> Collection[str]:
        """The tags of the device memory that is released."""
        tags: Collection[str] = self._core.model_executor.sleeping_tags
        return tags

    @property
    def loads_are_unordered(self) -> bool:
        """Whether the connector's loads may overtake the batches that were launched before them."""
        config = self._core.vllm_config.kv_transfer_config
        return bool(config and (config.is_kv_consumer or getattr(self._scheduler.connector, "has_unordered_loads", 0)))

    @property
    def must_deliver_kv(self) -> bool:
        """Whether the connector hands each finished request's KV to a decoder, which can't do without it."""
        return bool(getattr(self._scheduler.connector, "requires_kv_delivery", False))

    @property
    def held(self) -> Mapping[str, object]:
        """The requests that the scheduler knows, by id."""
        requests: Mapping[str, object] = self._scheduler.requests
        return requests

    def state(self, request_id: str) -> RequestState | None:
        it = self._scheduler.requests.get(request_id)
        if it is None:
            return None
        counts = (it.num_prompt_tokens, it.num_tokens, it.num_computed_tokens, it.num_output_placeholders)
        return RequestState(it.status.name, *counts)

    def lengths(self, ids: list[str]) -> list[int | None]:
        """Each request's num_tokens."""
        return [None if it is None else it.num_tokens for it in map(self._scheduler.requests.get, ids)]

    def placeholders(self, ids: Iterable[str]) -> list[int]:
        return [0 if it is None else it.num_output_placeholders for it in map(self._scheduler.requests.get, ids)]

    def tokens(self, request_id: str) -> list[int]:
        request = self._scheduler.requests.get(request_id)
        return [] if request is None else list(request.all_token_ids)

    def inputs_besides_tokens(self, request_id: str) -> list[tuple[int, object]]:
        """What else must be equal for two requests to share KV, each with the position from which it counts."""
        request = self._scheduler.requests.get(request_id)
        if request is None:
            return []
        whole = {"adapter": request.lora_request and request.lora_request.lora_name, "salt": request.cache_salt}
        inputs: list[tuple[int, object]] = [(0, it) for it in whole.items() if it[1]]
        inputs += [(feature.mm_position.offset, feature.identifier) for feature in request.mm_features]
        return inputs + list(_embedded_rows(request).items())

    def prompt_parts(self, request_id: str) -> PromptParts:
        """Those that the replayed worker gives to the model."""
        request = self._scheduler.requests[request_id]
        features = request.mm_features if self.worker is not None and self.worker.parts.encoder else ()
        rows = {position: Mark.of_a_row(it) for position, it in _embedded_rows(request).items()}
        adapter = request.lora_request.lora_int_id if request.lora_request else 0
        return PromptParts(list(map(ImageSpan.of, features)), rows, adapter)

    @property
    def max_loras(self) -> int:
        return int(getattr(self._core.vllm_config.lora_config, "max_loras", 0))

    def details(self, request_id: str) -> dict[str, Any]:
        """Every plain field of a request, those of other releases and of patches included. Empty if unknown."""
        request = self._scheduler.requests.get(request_id)
        if request is None:
            return {}
        queues = [name for name, ids in self.queues().items() if request_id in ids]
        place = {"queue": "+".join(queues) or None}
        return self._in_the_scheduler(request, place, slice(None)) | self._in_the_worker(request_id, slice(None))

    def every_state(self, most_tokens: int) -> dict[str, dict[str, Any]]:
        """The details of each request that the scheduler or the worker holds, with only its last output tokens."""
        places: dict[str, dict[str, Any]] = {}
        for name, ids in self.queues().items():
            for position, request_id in enumerate(ids):
                also = f"{places[request_id]['queue']}+" if request_id in places else ""
                places[request_id] = {"queue": also + name, "queue_position": position}
        nowhere, tail = {"queue": None, "queue_position": None}, slice(-most_tokens, None)
        states = {
            request_id: self._in_the_scheduler(request, places.get(request_id, nowhere), tail)
            | {"num_tokens": request.num_tokens, "num_output_tokens": request.num_output_tokens}
            for request_id, request in self._scheduler.requests.items()
        }
        for request_id in self.worker.held if self.worker else ():
            states.setdefault(request_id, {}).update(self._in_the_worker(request_id, tail))
        return states

    def _in_the_scheduler(self, request: Any, place: dict[str, Any], tokens: slice) -> dict[str, Any]:
        fields = {
            name: value.name if isinstance(value, enum.Enum) else value
            for name, value in vars(request).items()
            if isinstance(value, (int, str)) and name[0] != "_" and name not in _UNCHANGING
        }
        return {
            "status": fields.pop("status"),
            **place,
            "output_token_ids": list(request.output_token_ids[tokens]),
            "spec_token_ids": list(request.spec_token_ids),
            "block_ids": self.blocks_of(request.request_id),
            **fields,
        }

    def _in_the_worker(self, request_id: str, tokens: slice) -> dict[str, Any]:
        view = {} if self.worker is None else self.worker.details(request_id, tokens)
        return {f"worker.{name}": value for name, value in view.items()}

    def worker_view(self, request_id: str) -> dict[str, Any]:
        return {} if self.worker is None else self.worker.details(request_id, slice(None))

    @property
    def worker_lives(self) -> bool:
        return self.worker is not None and self.worker.failure is None

    def worker_holds(self, request_id: str) -> bool:
        return self.worker is not None and request_id in self.worker.held

    def worker_races(self) -> Mapping[Race, Sighting]:
        return {} if self.worker is None else self.worker.log.races

    def worker_lapses(self) -> Sequence[Lapse]:
        return () if self.worker is None else self.worker.lapses

    def images_in_the_worker(self) -> Collection[str]:
        return () if self.worker is None else self.worker.stages[0].cached_images

    def queues(self) -> dict[str, list[str]]:
        names = ("running", *self._queues)
        return {name: [request.request_id for request in getattr(self._scheduler, name)] for name in names}

    def running(self) -> list[str]:
        return [request.request_id for request in self._scheduler.running]

    def block_at(self, request_id: str, group: int, index: int) -> int | None:
        blocks = self._managers[group].req_to_blocks.get(request_id, ())
        return blocks[index].block_id if index < len(blocks) else None

    def containers(self) -> dict[str, Collection[Any]]:
        """The lists, sets and dicts with no size limit in the scheduler, the runner and a connector, by path."""
        *earlier, last = [it.runner for it in self.worker.stages] if self.worker and self.worker_lives else [None]
        runners = {"runner": last, **{f"runner.stage{rank}": it for rank, it in enumerate(earlier)}}
        return (
            _containers_of({"scheduler": self._scheduler} | runners | self.connector.sides)
            | self.connector.spent_handles
        )

    def connector_containers(self) -> dict[str, Collection[Any]]:
        """Without those of a BlockPool that a connector uses for its CPU tier, which is a cache by block id."""
        own = _containers_of(self.connector.sides) | self.connector.spent_handles
        return {path: it for path, it in own.items() if "block_pool." not in path}

    def reference_grammar(self, submit: Submit) -> "ReferenceGrammar | None":
        """A new one for this request. None if it has no grammar, or if the run has no tokenizer to compile it with."""
        tokenizer = getattr(self._core.structured_output_manager, "tokenizer", None)
        if tokenizer is None or not sampling_fields(submit).get("structured_outputs"):
            return None
        from vllm_trace.engine.grammar import reference_grammar  # it imports xgrammar, which few runs need

        return reference_grammar(self._core.vllm_config, tokenizer, submit)

    def blocks_of(self, request_id: str) -> list[int]:
        managers = [manager for manager in self._managers if manager.block_pool is self._pool]
        blocks = [block for manager in managers for block in manager.req_to_blocks.get(request_id, ())]
        return [block.block_id for block in blocks if not block.is_null]

    def tables(self, request_id: str) -> list[list[int]]:
        return [[block.block_id for block in it.req_to_blocks.get(request_id, ())] for it in self._managers]

    def block_holders(self) -> set[str]:
        return {request_id for manager in self._managers for request_id, it in manager.req_to_blocks.items() if it}

    def ref_counts(self) -> list[int | None]:
        """By block id; None for the null block."""
        return [None if block.is_null else block.ref_cnt for block in self._pool.blocks]

    @property
    def has_cached_blocks(self) -> bool:
        return any(block.block_hash is not None for block in self._pool.blocks)

    @property
    def num_free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def on_logprobs(self, callback: Callable[[list[Routed]], None]) -> None:
        """Be told where the scheduler puts a model output's logprobs."""
        watch_logprobs(self._scheduler, callback)

    def on_statistics(self, callback: Callable[[Statistics | None], None]) -> None:
        """Be told what the scheduler reports about itself after each model output."""
        watch_statistics(self._scheduler, callback)

    def on_blocks_freed(self, callback: Callable[[list[int]], None]) -> None:
        """Be told of blocks whose last reference goes, before anyone can take them again."""
        free, tell = self._pool.free_blocks, ours(callback)

        def free_and_tell(ordered_blocks: Any, *args: Any, **kwargs: Any) -> None:
            blocks = list(ordered_blocks)
            free(blocks, *args, **kwargs)
            tell([block.block_id for block in blocks if block.ref_cnt <= 0 and not block.is_null])

        self._pool.free_blocks = free_and_tell


def _embedded_rows(request: Any) -> dict[int, int]:
    """By position, the checksum of each row of its prompt embeddings that no token takes the place of."""
    if request.prompt_embeds is None:
        return {}
    is_token = getattr(request, "prompt_is_token_ids", None) or ()
    rows = enumerate(digest_rows(request.prompt_embeds)["crc32"])
    return {position: row for position, row in rows if not any(is_token[position : position + 1])}


def _containers_of(owners: dict[str, Any]) -> dict[str, Collection[Any]]:
    seen = set(map(id, owners.values()))
    return {path: it for name, owner in owners.items() for path, it in _containers(owner, name, seen)}


@functools.cache
def _keeps_books(module: str) -> bool:
    return module.startswith(("vllm.v1.core.", "vllm.v1.worker.")) or is_connector(module.replace(".", "/"))


def _containers(owner: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Collection[Any]]]:
    if path.count(".") > _DEEPEST:  # the free blocks are a linked list
        return
    slots = getattr(owner, "__slots__", ()) if is_connector(type(owner).__module__.replace(".", "/")) else ()
    for name, value in (getattr(owner, "__dict__", None) or {it: getattr(owner, it, None) for it in slots}).items():
        # A connector's OrderedDict is a cache that evicts its oldest entry.
        is_a_cache = isinstance(value, OrderedDict) and "connector" in path
        if isinstance(value, list | set | dict | deque) and getattr(value, "maxlen", None) is None and not is_a_cache:
            yield f"{path}.{name}", value
        is_several = type(value) is tuple or name == "_connectors"
        if type(value) is dict and name.endswith("_by_engine"):  # what NIXL keeps of each peer
            value, is_several = value.values(), True
        for number, part in enumerate(value if is_several else (value,)):
            if _keeps_books(type(part).__module__) and id(part) not in seen:
                seen.add(id(part))
                yield from _containers(part, f"{path}.{name}" + f"[{number}]" * is_several, seen)
