"""The stand-in for a worker's LoRA manager. It loads no weights, and keeps the mapping that the runner gives it."""

import contextlib
from typing import Any

from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from vllm_trace.engine.interface import AdapterMapping
from vllm_trace.engine.standins.link import nothing, ours
from vllm_trace.engine.worker.passive import Passive


class AdapterManager(Passive):
    mapping = AdapterMapping([], [], frozenset())
    dummy_lora_cache = contextlib.nullcontext
    add_dummy_lora = nothing

    def __init__(self) -> None:
        super().__init__(LRUCacheWorkerLoRAManager)

    @ours
    def set_active_adapters(self, requests: Any, mapping: Any) -> None:
        tokens, logits = (list(map(int, it)) for it in (mapping.index_mapping, mapping.prompt_mapping))
        self.mapping = AdapterMapping(tokens, logits, frozenset(it.lora_int_id for it in requests))

    def supports_tower_connector_lora(self) -> bool:
        return False

    def get_dummy_lora_warmup_rank(self, rank: int) -> int:
        return rank
