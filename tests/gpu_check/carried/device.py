"""A vLLM platform for a CUDA GPU without vLLM's compiled kernels, and its twin on the CPU.

Both are out-of-tree platforms, so vLLM takes the same branches on both: Triton attention and torch's native ops, and
never `vllm._C`, FlashAttention, FlashInfer or NVML. vLLM loads this module while it is itself half imported.
"""

import os

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from carried.environment import DEVICE_VARIABLE
from vllm_trace.engine.cpu import memory


def platform_plugin():
    return f"{__name__}.{'Gpu' if os.environ[DEVICE_VARIABLE] == 'cuda' else 'Cpu'}Platform"


class NativeOpsPlatform(Platform):
    _enum = PlatformEnum.OOT
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        """The bundle has none."""

    @classmethod
    def pre_register_and_update(cls, parser=None):
        """Inspect the model's class in this process. Another would not see the bundle's packages."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect_model: inspect_model()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.NativeOpsWorker"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        return AttentionBackendEnum.TRITON_ATTN.get_path()

    @classmethod
    def get_device_name(cls, device_id=0):
        return cls.device_name

    @classmethod
    def is_pin_memory_available(cls):
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls):
        """The draft model's layers share their numbers with the target's, which the GPU model runner allows."""

    @classmethod
    def get_current_memory_usage(cls, device=None):
        """Only logged."""
        return 0.0

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)


class GpuPlatform(NativeOpsPlatform):
    device_name = device_type = "cuda"
    dispatch_key = "CUDA"

    def __init__(self):
        # vLLM calls this as it shuts down, and torch 2.11 lacks it. The process is about to end anyway.
        if not hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache = lambda: None

    @classmethod
    def set_device(cls, device):
        torch.cuda.set_device(device)

    @classmethod
    def num_compute_units(cls, device_id=0):
        return torch.cuda.get_device_properties(device_id).multi_processor_count

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor):
        """vLLM has a compiled op for this. Under unified addressing, pinned memory has one address for both sides."""
        if not cpu_tensor.numel():
            return cpu_tensor.to("cuda")
        data = torch.as_tensor(_PinnedBytes(cpu_tensor), device="cuda")
        return data.view(cpu_tensor.dtype).as_strided(cpu_tensor.shape, cpu_tensor.stride())


class _PinnedBytes:
    """Offers a pinned tensor's memory as a CUDA array. The tensor that torch makes of it keeps this alive."""

    def __init__(self, tensor):
        self._tensor = tensor
        size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
        data = (tensor.data_ptr(), False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


class CpuPlatform(NativeOpsPlatform):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    def __init__(self):
        memory.install()

    @classmethod
    def set_device(cls, device):
        """There is only one."""

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor):
        return cpu_tensor
