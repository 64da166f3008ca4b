"""Build vLLM's real EngineCore, or EngineCoreProc without its sockets, around the stand-ins."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from vllm.distributed.kv_events import EventPublisherFactory, NullEventPublisher
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.v1 import structured_output
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.engine import core as vllm_core

from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.serde.walk_order import WalkOrder, has_walk_order
from vllm_trace.engine.standins.executor import StandInExecutor
from vllm_trace.engine.standins.link import Link, nothing, ours, replaced, subclass_with
from vllm_trace.engine.standins.moved import standing_in
from vllm_trace.traces.events import WALK_ORDER, Fields


@dataclass
class EngineSpec:
    config: Any
    has_loop: bool = True
    collects_stats: bool = False
    reports_finished: bool = False
    batch_queue_size: int | None = None
    none_hash: bytes = bytes(32)
    encoder_budget: tuple[int, ...] = (0, 0)
    """Tokens that the encoder may compute in a step, and that its cache holds. The model's processor would say."""
    tokenizer: Any = None
    renderer: Any = None
    """For a frontend. It is made with the config, while the stand-in model's folder still has the tokenizer."""
    header: Fields = field(default_factory=dict)
    """That of the recording. It is empty for a scenario."""
    worker_answers: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    """Methods of the engine that would need the device or other engines."""


class _NoSleep:
    """The `time` module, for a loop that naps a millisecond after every empty step."""

    def __getattr__(self, name: str) -> Any:
        return (lambda seconds: None) if name == "sleep" else getattr(time, name)


def build_core(spec: EngineSpec, link: Link) -> Any:
    def start_worker(executor: Any, kv_cache_config: Any) -> Fields:
        given = (feature.start_worker(spec.config, kv_cache_config, link, spec.header) for feature in FEATURES)
        return {name: it for answers in given for name, it in answers.items()}

    attributes = {"link": link, "batch_queue_size": spec.batch_queue_size, "worker_answers": spec.worker_answers}
    executor = subclass_with(StandInExecutor, {**attributes, "start_worker": start_worker})
    compute_budget, cache_size = spec.encoder_budget
    budget = SimpleNamespace(
        encoder_compute_budget=compute_budget, encoder_cache_size=cache_size, mm_max_toks_per_item={}
    )
    cache_owner = vllm_core if hasattr(vllm_core, "engine_receiver_cache_from_config") else MULTIMODAL_REGISTRY
    vllm_core.time = _NoSleep()
    replacements = [
        (structured_output, "cached_tokenizer_from_config", lambda *args, **kwargs: spec.tokenizer),
        (vllm_scheduler, "MultiModalBudget", lambda *args, **kwargs: budget),
        (EventPublisherFactory, "create", lambda *args, **kwargs: NullEventPublisher()),
        # Submits are recorded after this cache has filled them in.
        (cache_owner, "engine_receiver_cache_from_config", nothing),
        # Both are for a process with one engine: the first would leak ours, the second pin their switches.
        (vllm_core, "freeze_gc_heap", nothing),
        (vllm_core, "enable_envs_cache", nothing),
        *(it for feature in FEATURES for it in feature.replacements(link, spec.header)),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(standing_in(*replacement))
        # Older releases ask the registry, and newer ones the config.
        stack.enter_context(replaced(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", lambda *args: bool(cache_size)))
        core = _construct(spec, executor, link.rank)
    kv_cache_utils.NONE_HASH = spec.none_hash
    for feature in FEATURES:
        feature.stand_in(core, link, spec.header)
    return core


def _construct(spec: EngineSpec, executor: type, rank: Any) -> Any:
    config, stats = spec.config, spec.collects_stats
    if not spec.has_loop:
        cls = type("EngineCore", (vllm_core.EngineCore,), spec.overrides)
        return cls(config, executor, stats, include_finished_set=spec.reports_finished)

    @contextlib.contextmanager
    def handshakes(*args: Any, **kwargs: Any) -> Iterator[Any]:
        coordinator = "none" if (rank.has_coordinator if rank else spec.reports_finished) else None
        yield vllm_core.EngineZmqAddresses(inputs=[], outputs=[], coordinator_output=coordinator)

    no_sockets = {
        "_perform_handshakes": handshakes,
        "process_input_sockets": lambda self, *args: args[-1].set(),
        "process_output_sockets": lambda self, *args: None,
    }
    if rank is not None:
        cls = type("DPEngineCoreProc", (vllm_core.DPEngineCoreProc,), {**no_sockets, **spec.overrides})
        with rank.joining():
            rank.core = cls(rank.own_config(config), True, "", executor, stats)
        return rank.core
    cls = type("EngineCoreProc", (vllm_core.EngineCoreProc,), {**no_sockets, **spec.overrides})
    core = cls(config, True, "", executor, stats)
    core.process_input_queue_block = False
    return core


def force_walk_order(scheduler: Any, link: Link) -> None:
    """`finish_requests` walks set(ids). Let the driver, and not the hash seed, decide in which order.

    The order in which blocks are freed changes which ones later requests get, and so the batches.
    """
    finish = scheduler.finish_requests
    owner = next(cls for cls in reversed(type(scheduler).__mro__) if cls.__name__ == "Scheduler")
    module = sys.modules[owner.__module__]

    class KeepingOrder(type):
        """Stands for `set` in the scheduler's module, and behaves like it for all other sets."""

        def __call__(cls, items: Any = ()) -> Any:
            return WalkOrder(items) if isinstance(items, WalkOrder) else set(items)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, set)

        def __getitem__(cls, item: Any) -> Any:
            return cls

    keeping_order = KeepingOrder("set", (set,), {})

    @ours
    def ordered(ids: Any) -> WalkOrder:
        given = sorted(ids) if type(ids) in (set, frozenset) else list(ids)
        order = link.ask(WALK_ORDER, None, [given]).get("value", given)
        return WalkOrder(order if set(order) == set(given) else given)

    def finish_in_order(request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_walk_order(request_ids):
            return finish(request_ids, *args, **kwargs)
        with replaced(module, "set", keeping_order):
            return finish(ordered(request_ids), *args, **kwargs)

    scheduler.finish_requests = finish_in_order
