"""The base of our two vLLM platforms, the replay's and the CPU server's, whose device is the host's CPU.

It answers as a GPU does wherever vLLM's bookkeeping depends on the answer, so that the same code paths run.
vLLM loads this module while it is itself half imported, so it imports only the platform's interface.
"""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from vllm_trace.engine.cpu import memory


class HostPlatform(Platform):
    # Not PlatformEnum.CPU: that selects vLLM's own CPU backend, with other runners and compiled kernels.
    _enum = PlatformEnum.OOT
    device_type = "cpu"
    dist_backend = "gloo"

    def __init__(self) -> None:
        # Every process builds a platform, also one that has no worker.
        memory.install()

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels are for GPUs, and need not be installed."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return str(cls.device_name)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: Any) -> Any:
        """The V2 runner has the device read some of the host's memory in place."""
        return memory.as_seen_by_the_device(cpu_tensor)

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        """Only logged: the KV cache is sized from the config, not from what the weights leave."""
        return 0.0


def answer_views_of_host_memory() -> None:
    """Up to 0.35, vLLM makes such a view without asking the platform."""
    if not hasattr(Platform, "get_accelerator_view_from_cpu_tensor"):
        from vllm.v1.worker.gpu import buffer_utils

        buffer_utils.get_accelerator_view_from_cpu_tensor = HostPlatform.get_accelerator_view_from_cpu_tensor
