"""The vLLM platform of a replay, which changes no setting. vLLM's own CPU platform would turn async scheduling off."""

from typing import Any

import torch
import vllm.platforms

from vllm_trace.engine.cpu.host import HostPlatform


class NoDevice(HostPlatform):
    device_name = "none"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """The config stays as the scenario gave it."""

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 0

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return 0, 0

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()


def install() -> None:
    """For a Python that has a platform of its own, before anything else of vLLM is imported."""
    vllm.platforms._current_platform = NoDevice()
