"""vLLM's GPU worker on the CPU: no device to claim, profile or warm up, and torch in place of sampling kernels."""

import contextlib
import functools
import os
from typing import Any
from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker, utils, worker_base
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_trace.engine.cpu import collectives, host, streams

MIN_KV_CACHE_TOKENS = 8192
# Beyond this vLLM asks for a smaller --max-model-len, which is kinder than filling the machine's memory.
MAX_KV_CACHE_BYTES = 4 << 30


@functools.cache
def _install_stand_ins() -> None:
    streams.install()
    topk_topp_sampler.HAS_TRITON = False  # vLLM then takes its torch path; the Triton one fails in the interpreter
    if HAS_TRITON:
        from vllm_trace.engine.cpu import interpreter

        interpreter.install()


class _AsCpu:
    def __getattr__(self, name: str) -> Any:
        return (lambda: True) if name == "is_cpu" else getattr(current_platform, name)


class CpuDeviceWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        _install_stand_ins()
        if self.parallel_config.pipeline_parallel_size > 1:
            collectives.install()
        if "OMP_NUM_THREADS" not in os.environ:
            # OpenMP's threads spin against the frontend for small machines' cores, and can hang after a fork.
            torch.set_num_threads(1)
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = self._model_runner_class()(self.vllm_config, self.device)

    def _model_runner_class(self) -> Any:
        # The switch went when the V1 runner did.
        if getattr(self, "use_v2_model_runner", True):
            from vllm.v1.worker.gpu import model_runner
            from vllm.v1.worker.gpu.sample import sampler

            sampler.gumbel_sample = _gumbel_sample
            host.answer_views_of_host_memory()
            return model_runner.GPUModelRunner
        from vllm.v1.worker import gpu_model_runner

        _give_xgrammar_lists()
        return gpu_model_runner.GPUModelRunner

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def determine_available_memory(self) -> int:
        """Room for one request of the greatest length or many short ones, found with no profile run."""
        if requested := self.cache_config.kv_cache_memory_bytes:
            return int(requested)
        model, parallel = self.model_config, self.parallel_config
        channels = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * model.get_head_size()
        # The spare blocks cover the null block, rounding and lookahead slots.
        tokens = max(model.max_model_len, MIN_KV_CACHE_TOKENS) + 4 * self.cache_config.block_size
        return min(int(tokens * 2 * channels * model.dtype.itemsize), MAX_KV_CACHE_BYTES)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """A draft model's layers share their numbers with the target's, which vLLM allows only on devices it knows."""
        with mock.patch.object(utils, "current_platform", _AsCpu(), create=True):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        """Nothing is compiled or captured, so a warm-up would only delay the start."""
        runner, dtype = self.model_runner, self.model_config.dtype
        if self.parallel_config.pipeline_parallel_size > 1 and getattr(runner, "intermediate_tensors", ()) is None:
            make = runner.model.make_empty_intermediate_tensors  # the V1 runner leaves this to its profile run
            runner.intermediate_tensors = make(runner.max_num_tokens, dtype, self.device)
        set_random_seed(self.model_config.seed)
        if hasattr(worker_base, "CompilationTimes"):
            return worker_base.CompilationTimes(language_model=0.0, encoder=0.0)
        return 0.0


def _give_xgrammar_lists() -> None:
    """The V1 runner names the rows to mask with a tensor, which only xgrammar's GPU kernel takes."""
    import xgrammar

    apply_bitmask = xgrammar.apply_token_bitmask_inplace

    def apply_to_listed_rows(logits: Any, bitmask: Any, indices: Any = None) -> None:
        apply_bitmask(logits, bitmask, indices=indices.tolist() if torch.is_tensor(indices) else indices)

    xgrammar.apply_token_bitmask_inplace = apply_to_listed_rows


def _gumbel_sample(logits: Any, idx_mapping: Any, temperatures: Any, seeds: Any, positions: Any, **_: Any) -> Any:
    """Draw a token from each row of logits, which the sampler has already scaled by temperature.

    As in the kernel, the draw depends on the request's seed and position alone, so neither batching nor
    preemption changes a seeded request's text. The random numbers are not the GPU's.
    """
    tokens = logits.argmax(dim=-1)
    for row, request in enumerate(idx_mapping.tolist()):
        if temperatures[request] != 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            waits = torch.empty(logits.shape[-1]).exponential_(generator=generator)
            tokens[row] = (logits[row] - waits.log()).argmax()
    return tokens
