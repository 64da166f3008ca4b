"""vLLM's two caches of processed images: the core's, and the frontend's mirror of it.

The frontend sends an image that its mirror has as a bare hash. The model's processor, which would ask the mirror, is a
stand-in, and what it makes of an image is empty.
"""

import importlib
from types import SimpleNamespace
from typing import Any

from vllm.config.multimodal import MultiModalConfig
from vllm.multimodal import cache
from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange

from vllm_trace.engine.standins.link import nothing, subclass_with
from vllm_trace.traces.scenario.schema import Send


def connect_the_caches(renderer: Any, core: Any) -> None:
    """Both are new and empty. Runs with one config share the renderer."""
    module = importlib.import_module(f"{cache.__name__}.lru") if hasattr(cache, "__path__") else cache
    mirror = getattr(module, "LruKeyReplicatedSenderCache", None) or module.MultiModalProcessorSenderCache
    receiver = getattr(module, "LruKeyReplicatedReceiverCache", None) or module.MultiModalReceiverCache
    model = SimpleNamespace(get_multimodal_config=MultiModalConfig)
    core.mm_receiver_cache, renderer._mm_processor_cache = receiver(model), mirror(model)
    core.mm_receiver_cache._cache.getsizeof = lambda item: 1  # vLLM can't measure an empty one
    if "mm_processor_cache" not in vars(type(renderer)):
        own = {"mm_processor_cache": property(lambda it: it._mm_processor_cache)}
        renderer.__class__ = subclass_with(type(renderer), own)


def processed(send: Send, renderer: Any) -> dict[str, Any]:
    """The keys of a rendered prompt that has these images."""
    images, mirror = sorted(send.images, key=lambda it: it.at), renderer.mm_processor_cache
    getattr(renderer, "_drain_mm_cache_invalidations", nothing)()
    sent = [mirror.get_and_update_item((MultiModalKwargsItem.dummy(), []), it.name)[0] for it in images]
    return {
        "type": "multimodal",
        "mm_kwargs": {"image": [None if it is None else {} for it in sent]},
        "mm_hashes": {"image": [it.name for it in images]},
        "mm_placeholders": {"image": [PlaceholderRange(offset=it.at, length=it.length) for it in images]},
    }
