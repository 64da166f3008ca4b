"""The vLLM platform of `trace record --vllm`, which serves a small dense model on the CPU.

vLLM loads this module while it is itself half imported, so all but the interface is imported on use.
"""

import atexit
import gc
from typing import Any

import torch

from vllm_trace.engine.cpu.host import HostPlatform

BLOCK_SIZE = 16


class CpuDevicePlatform(HostPlatform):
    device_name = "cpu"
    dispatch_key = "CPU"
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        super().__init__()
        # vLLM freezes the heap, and Triton's bindings would list all that is frozen as leaks on exit.
        atexit.register(gc.unfreeze)

    @property
    def supported_dtypes(self) -> list[Any]:
        """What `--dtype auto` chooses from. Most CPUs only emulate half precision."""
        return [torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Inspect model classes in this process: vLLM starts another only to keep CUDA uninitialised."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect_model: inspect_model()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        _refuse_gpu_features(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_trace.engine.cpu.worker.CpuDeviceWorker"
        if vllm_config.cache_config.block_size is None:
            vllm_config.cache_config.block_size = BLOCK_SIZE

    @classmethod
    def get_attn_backend_cls(cls, *_args: Any, **_kwargs: Any) -> str:
        return "vllm_trace.engine.cpu.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_trace.engine.cpu.communicator.Communicator"

    @classmethod
    def set_device(cls, device: Any) -> None:
        """Each of a worker's threads selects the device; there is only one."""

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL would pin the worker to one core of each node."""
        return []

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)


def _refuse_gpu_features(vllm_config: Any) -> None:
    model = vllm_config.model_config
    if model is None:
        return
    # A dense model that is only declared to have experts needs no kernels, and makes data-parallel ranks step together.
    only_claims_experts = isinstance(model.hf_overrides, dict) and "num_local_experts" in model.hf_overrides
    wanted = {
        "quantized weights": model.quantization is not None,
        "a quantized KV cache": vllm_config.cache_config.cache_dtype != "auto",
        "mixture-of-experts models": model.is_moe and not only_claims_experts,
        "latent attention (MLA)": model.use_mla,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "LoRA": vllm_config.lora_config is not None,
    }
    if features := [feature for feature, is_wanted in wanted.items() if is_wanted]:
        raise ValueError(
            f"vllm-trace's CPU device has no kernels for {' or '.join(features)}. "
            "Serve a small dense model such as HuggingFaceTB/SmolLM2-135M-Instruct, or record on a GPU."
        )
