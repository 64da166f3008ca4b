"""A vLLM platform whose device is the CPU, so that an official GPU wheel serves a small model anywhere.

The scheduler, the engine core, the executors and the GPU model runners are vLLM's own. Only what needs a
GPU or a compiled extension has a stand-in. This module is imported outside engines too, so it imports
nothing of theirs.
"""

# These are read while torch, Triton and vLLM are imported, which is before any plugin could set them.
WITHOUT_A_GPU = {
    # Hides real GPUs, and is also what makes vLLM accept a Triton that has no driver.
    "CUDA_VISIBLE_DEVICES": "",
    # A few sampler helpers are compiled whatever the engine's config says; that costs seconds each.
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
ENVIRONMENT = {**WITHOUT_A_GPU, "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}


def platform_plugin() -> str:
    """The `vllm.platform_plugins` entry point. vLLM prefers a plugin to any device that it detects."""
    return "vllm_trace.engine.cpu.platform.CpuDevicePlatform"
