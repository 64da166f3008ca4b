"""An EngineCore with an executor of its own, as people write one to reproduce a bug. It knows nothing of vllm-trace.

The config is that of an FP8 mixture-of-experts model with MLA and remote code, on a platform that poses as eight
H100s. Import `build` before anything else of vLLM.
"""

import dataclasses
import json
import tempfile
import zlib
from concurrent.futures import Future
from pathlib import Path

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class EightH100s(Platform):
    _enum = PlatformEnum.OOT
    device_name, device_type, dist_backend = "cuda", "cpu", "gloo"
    import_kernels = classmethod(lambda cls: None)
    device_count = classmethod(lambda cls: 8)
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    is_pin_memory_available = classmethod(lambda cls: False)
    support_hybrid_kv_cache = classmethod(lambda cls: True)


vllm.platforms._current_platform = EightH100s()

from vllm import ModelRegistry, SamplingParams  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.engine import EngineCoreRequest  # noqa: E402
from vllm.v1.engine.core import EngineCore  # noqa: E402
from vllm.v1.executor.abstract import Executor  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402

SECRET = "hf_not_for_the_trace"
REMOTE_CODE = """
from transformers import PretrainedConfig

class HouseConfig(PretrainedConfig):
    model_type = "deepseek_v3"
"""
CONFIG = {
    "architectures": ["HouseForCausalLM"],
    "model_type": "house",
    "auto_map": {"AutoConfig": "configuration_house.HouseConfig"},
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_hidden_layers": 2,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 4096,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}


class HouseForCausalLM(torch.nn.Module):
    supports_lora = supports_pp = True
    packed_modules_mapping = embedding_modules = None

    def __init__(self, vllm_config, prefix=""):
        raise NotImplementedError

    def forward(self, input_ids, positions, intermediate_tensors=None):
        raise NotImplementedError

    embed_input_ids = compute_logits = make_empty_intermediate_tensors = forward


ModelRegistry.register_model("HouseForCausalLM", HouseForCausalLM)


class Later(Future):
    """Done only once it is waited for, like a batch on a GPU."""

    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def result(self, timeout=None):
        if not self.done():
            self.set_result(self.compute())
        return super().result()


class OwnExecutor(Executor):
    """`while_running` and `extra_fields` are lists of what is to happen to the next outputs."""

    supported_tasks = ("generate",)

    def _init_executor(self):
        self.while_running, self.extra_fields, self.scheduler = [], [], None

    @property
    def max_concurrent_batches(self):
        return 2 if self.scheduler_config.async_scheduling else 1

    def check_health(self):
        pass

    def collective_rpc(self, method, *args, **kwargs):
        spec = kv.MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
        if method == "get_kv_cache_layer_configs":
            from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

            return [{"layers.0.attn": FullAttentionManager.layer_config(spec)}] * 8
        if method == "get_supported_kv_cache_layouts":
            from vllm.v1.attention.backends.utils import KVCacheLayout

            return [[layout.name for layout in KVCacheLayout]]
        answers = {
            "get_kv_cache_spec": {"layers.0.attn": spec},
            "determine_available_memory": 2**30,
            "extensible_kv_cache_unsupported_reason": "no device",
        }
        return [] if method == "compile_or_warm_up_model" else [answers.get(method)] * 8

    def execute_model(self, scheduler_output, non_block=False):
        requests = [self.scheduler.requests[it] for it in scheduler_output.num_scheduled_tokens]
        tokens = [[] if it.is_prefill_chunk else [token_for(it)] for it in requests]
        self.batch = Later(lambda: self.output([it.request_id for it in requests], tokens))
        return Later(lambda: None) if requests else self.batch

    def sample_tokens(self, grammar_output, non_block=False):
        return self.batch if non_block else self.batch.result()

    def output(self, req_ids, tokens):
        if self.while_running:
            self.while_running.pop(0)()
        fields = {"req_ids": req_ids, "sampled_token_ids": tokens, **(self.extra_fields or [{}]).pop(0)}
        if "req_id_to_index" in {it.name for it in dataclasses.fields(ModelRunnerOutput)}:
            fields["req_id_to_index"] = {req_id: row for row, req_id in enumerate(req_ids)}
        return ModelRunnerOutput(**fields)


def token_for(request):
    return 10 + zlib.crc32(f"{request.request_id} {request.num_computed_tokens}".encode(errors="replace")) % 900


def build(model=CONFIG, executor=OwnExecutor, **settings):
    """The model's files are gone by the time this returns."""
    with tempfile.TemporaryDirectory(prefix="house-model-") as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        Path(folder, "configuration_house.py").write_text(REMOTE_CODE)
        defaults = {"block_size": 16, "num_gpu_blocks_override": 300, "async_scheduling": False}
        if hasattr(EngineArgs, "swap_space"):
            defaults["swap_space"] = 0
        arguments = EngineArgs(
            model=folder,
            trust_remote_code=True,
            skip_tokenizer_init=True,
            hf_token=SECRET,
            tensor_parallel_size=8,
            distributed_executor_backend="mp",
            enforce_eager=True,
            **{**defaults, **settings},
        )
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        core = EngineCore(config, executor, False)
    core.model_executor.scheduler = core.scheduler
    return core


def submit(core, request_id, prompt, max_tokens=4, sampling=None, **fields):
    unset = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"])
    request = EngineCoreRequest(
        request_id=request_id,
        prompt_token_ids=prompt and list(prompt),
        sampling_params=SamplingParams(max_tokens=max_tokens, **(sampling or {})),
        arrival_time=0.0,
        **{**unset, **fields},
    )
    core.add_request(*core.preprocess_add_request(request))


def step(core, times=1):
    for _ in range(times):
        core.post_step(core.step_fn()[1])


def drain(core):
    while core.scheduler.has_requests() or core.batch_queue:
        step(core)
