"""The stand-in for a worker's LoRA manager. It loads no weights, and keeps the mapping that the runner gives it."""

import contextlib
from typing import Any

from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from vllm_trace.engine.interface import AdapterMapping, Duty
from vllm_trace.engine.standins.link import ours
from vllm_trace.engine.worker.duties import Report
from vllm_trace.engine.worker.passive import Passive

_NO_MAPPING = AdapterMapping([], [], frozenset())


class AdapterManager(Passive):
    mapping = _NO_MAPPING
    dummy_lora_cache = contextlib.nullcontext

    def __init__(self, max_loras: int, report: Report) -> None:
        super().__init__(LRUCacheWorkerLoRAManager)
        self.max_loras, self._report = max_loras, report
        self._dummies: set[int] = set()
        """Their weights are zeros, and their ids are those that users' adapters get too."""
        self.serves_requests = False

    def forget_the_mapping(self) -> None:
        self.mapping = _NO_MAPPING

    def add_dummy_lora(self, lora_request: Any, *args: Any, **kwargs: Any) -> None:
        self._dummies.add(lora_request.lora_int_id)

    def remove_all_adapters(self) -> None:
        self._dummies.clear()

    @ours
    def set_active_adapters(self, requests: Any, mapping: Any) -> None:
        tokens, logits = (list(map(int, it)) for it in (mapping.index_mapping, mapping.prompt_mapping))
        active = frozenset(it.lora_int_id for it in requests)
        self.mapping = AdapterMapping(tokens, logits, active)
        if self.serves_requests:
            if self._dummies:
                self._fault("left behind", f"the dummy adapter {min(self._dummies)} is still loaded for a real batch")
        elif missing := {*active, *tokens, *logits} - {0, *self._dummies}:
            self._fault("not loaded", f"a dummy batch uses the adapter {min(missing)}, for which no dummy was added")
        elif inactive := {*tokens, *logits} - {0, *active}:
            self._fault("not activated", f"a dummy batch uses the adapter {min(inactive)}, and doesn't activate it")
        elif len(self._dummies) > self.max_loras:
            self._fault("too many", f"{len(self._dummies)} dummy adapters are added, over max_loras")

    def _fault(self, form: str, message: str) -> None:
        self._report(Duty.DUMMY_ADAPTERS, form, message)

    def supports_tower_connector_lora(self) -> bool:
        return False

    def get_dummy_lora_warmup_rank(self, rank: int) -> int:
        return rank
