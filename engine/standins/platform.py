"""A platform with no opinions. vLLM's own CPU platform won't do: it turns async scheduling off."""

from typing import Any

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class NoDevice(Platform):
    _enum = PlatformEnum.OOT
    device_name = "none"
    device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """The config stays as the scenario gave it."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 0

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()


def install() -> None:
    """For a Python that has a platform of its own, before anything else of vLLM is imported."""
    vllm.platforms._current_platform = NoDevice()
