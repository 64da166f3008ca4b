"""The environment of a run. It imports only the standard library."""

import os

DEVICE_VARIABLE = "GPU_CHECK_DEVICE"

_ALWAYS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # xgrammar's import would else build an extension for an older torch
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "VLLMTRACE_FOLLOW": "0",
}
_BY_DEVICE = {
    "cuda": {"TRITON_INTERPRET": "0"},
    "cpu": {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
}


def environment_for(device, module_path, caches):
    """The machine's own settings of vLLM and of the recorder are left out, and no cache is written elsewhere."""
    ignored = ("VLLM", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return {
        **inherited,
        **_ALWAYS,
        **_BY_DEVICE[device],
        DEVICE_VARIABLE: device,
        "PYTHONPATH": os.pathsep.join(map(str, module_path)),
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
    }
