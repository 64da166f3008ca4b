"""vLLM's GPU worker and model runner, less the measuring of memory and the warm-up, which load compiled kernels."""

import contextlib

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

KV_CACHE_BYTES = 2**26


class NativeOpsWorker(gpu_worker.Worker):
    batches_launched = 0

    def init_device(self):
        self.device = torch.device("cuda:0" if current_platform.device_type == "cuda" else "cpu")
        current_platform.set_device(self.device)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, current_platform.dist_backend
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        return KV_CACHE_BYTES

    def compile_or_warm_up_model(self):
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output):
        NativeOpsWorker.batches_launched += 1
        return super().execute_model(scheduler_output)
