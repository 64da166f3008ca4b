"""Run the named stories, each on an EngineCore of its own, so that each becomes one stream of the trace."""

import contextlib
import os
import signal
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

from bare_core import SECRET, build, drain, step, submit  # isort: skip

import torch
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched import scheduler as scheduler_module
from vllm.v1.outputs import KVConnectorOutput, LogprobsTensors
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar


def with_connector(**settings):
    transfer = KVTransferConfig(
        kv_connector="HouseConnector",
        kv_connector_module_path="house_connector",
        kv_role="kv_both",
        kv_connector_extra_config={"store": f"redis://user:{SECRET}@store", "login": SECRET},
    )
    core = build(kv_transfer_config=transfer, **{"num_gpu_blocks_override": 40, "max_model_len": 256, **settings})
    core.scheduler.connector.pool = core.scheduler.kv_cache_manager.block_pool
    return core


def report(core, **sets):
    core.model_executor.extra_fields.append({"kv_connector_output": KVConnectorOutput(**sets)})
    step(core)


def reused_id():
    """As reported in vLLM issue 42492: two peers are live, and a third's id is taken over."""
    core = build(async_scheduling=True, max_num_batched_tokens=32, max_num_seqs=8)
    submit(core, "peer-1", range(10, 16), 12)
    submit(core, "peer-2", range(20, 26), 12)
    step(core, 3)
    submit(core, "a", range(100, 108))
    step(core)
    core.abort_requests(["a"])
    submit(core, "a", range(200, 260))
    drain(core)


def late_transfer():
    """As reported in vLLM issue 43226: a request is aborted with a transfer in flight."""
    late_transfer_on(with_connector())


def late_transfer_on(core):
    submit(core, "load-save", range(100, 140))
    submit(core, "peer", range(10, 16), 12)
    step(core, 3)
    core.abort_requests(["load-save"])
    report(core, finished_recving={"load-save"})
    step(core, 2)
    report(core, finished_sending={"load-save"})
    step(core)


def busy_connector():
    core = with_connector()
    saves = {f"{number}-save" for number in range(6)}
    for number, request_id in enumerate(["pinned", "shortened", "load", *sorted(saves)]):
        submit(core, request_id, range(number * 50, number * 50 + 40), 2)
    submit(core, "peer", range(10, 16), 30)
    step(core, 5)
    report(core, finished_recving={"load"})
    report(core, finished_sending=saves | {"unpin"})
    submit(core, "takes the freed blocks", range(300, 540))
    drain(core)


def cpu_offload():
    """vLLM's own offloading connector, which pins blocks. Its copies need a GPU, so each just ends a step later."""
    try:
        from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata
    except ImportError:
        return two_requests(build())

    transfer = KVTransferConfig(
        kv_connector="SimpleCPUOffloadConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 2**28},
    )
    core = build(kv_transfer_config=transfer, num_gpu_blocks_override=16, max_model_len=160)
    executor, earlier = core.model_executor, []
    execute = executor.execute_model

    def execute_and_copy(batch, **options):
        for it in earlier[-1:]:
            stored = SimpleCPUOffloadWorkerMetadata({it.store_event: 8}) if it.store_event >= 0 else None
            loaded = set(it.load_event_to_reqs.get(it.load_event, ()))
            report = KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=stored)
            executor.extra_fields.append({"kv_connector_output": report})
        earlier.append(batch.kv_connector_metadata)
        return execute(batch, **options)

    executor.execute_model = execute_and_copy
    for number, start in enumerate([100, 300, 500, 700, 100, 300]):
        submit(core, f"r{number}", range(start, start + 90), 8)
        drain(core)
    return None


def rank_reports():
    """Of eight ranks, one is a step late with its report."""
    core = with_connector()
    submit(core, "load", range(100, 140))
    step(core, 3)
    ranks = [core.model_executor.output([], []) for _ in range(8)]
    for late in (False, True):
        for rank, output in enumerate(ranks):
            output.kv_connector_output = KVConnectorOutput(finished_recving={"load"} if late == (rank == 5) else None)
        merged = core.model_executor.kv_output_aggregator.aggregate(ranks).kv_connector_output
        report(core, finished_recving=merged.finished_recving)
    drain(core)


def mass_abort():
    """The order in which these are freed is the hash order of their ids, and decides who gets which blocks."""
    core = build(async_scheduling=True, num_gpu_blocks_override=26, max_model_len=400)
    ids = [f"victim-{number}" for number in range(12)]
    for number, request_id in enumerate(ids):
        submit(core, request_id, range(number * 40, number * 40 + 20), 9)
    step(core, 2)
    core.model_executor.while_running.append(lambda: core.abort_requests(iter(ids)))
    step(core)
    submit(core, "heir", range(500, 880), cache_salt=SECRET)
    step(core, 2)
    with contextlib.suppress(ValueError):
        core.pause_scheduler("no such mode")
    core.pause_scheduler("keep", False)
    step(core, 2)
    core.resume_scheduler()
    drain(core)


def seeing_core(**settings):
    """The model has no image processor to ask, so its answers are put in by hand."""
    budget = SimpleNamespace(encoder_compute_budget=24, encoder_cache_size=24, mm_max_toks_per_item={"image": 20})
    with (
        patch.object(scheduler_module, "MultiModalBudget", lambda *args: budget),
        patch.object(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", lambda *args: True, create=True),
        patch.object(MULTIMODAL_REGISTRY, "engine_receiver_cache_from_config", lambda *args: None, create=True),
        patch("vllm.v1.engine.core.engine_receiver_cache_from_config", lambda *args: None, create=True),
        patch("vllm.config.ModelConfig.supports_multimodal_inputs", property(lambda self: True), create=True),
    ):
        return build(**settings)


def rich_inputs():
    """Images, an adapter, embeddings, a Request built by hand, KV events, and a tensor that must not be read."""
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint="inproc://events")
    core = seeing_core(enable_lora=True, kv_events_config=events)
    for request_id, image in (("cat", "cat"), ("dog", "dog"), ("same cat", "cat")):
        place = PlaceholderRange(offset=2, length=20, is_embed=torch.arange(20) % 5 > 0)
        submit(core, request_id, [7] * 40, mm_features=[MultiModalFeatureSpec(None, "image", image, place)])
    submit(core, "adapted", [7] * 40, lora_request=LoRARequest("adapter", 1, "/adapters/one"))
    embeds = torch.rand(40, 8)
    submit(core, "embeds", None, prompt_embeds=embeds)
    step(core)
    submit(core, "same start", None, prompt_embeds=torch.cat([embeds[:20], torch.rand(20, 8)]))
    params = core.scheduler.requests["adapted"].sampling_params
    core.add_request(Request("by hand", [7] * 20, params, None, block_hasher=core.request_block_hasher))
    on_device = torch.empty(3, 2, device="meta")
    core.model_executor.extra_fields.append({"prompt_logprobs_dict": {"adapted": LogprobsTensors(*[on_device] * 3)}})
    drain(core)


class EvenTokens(StructuredOutputGrammar):
    def accept_tokens(self, request_id, tokens):
        return True

    def validate_tokens(self, tokens):
        return [it for it in tokens if it % 2 == 0]

    def is_terminated(self):
        return False

    def fill_bitmask(self, *args):
        pass

    rollback = reset = fill_bitmask


class Thinker:
    implicit_reasoning_end_token_ids = frozenset()

    def __init__(self, **options):
        pass

    def is_reasoning_end(self, tokens):
        return False

    def is_reasoning_end_streaming(self, tokens, new_tokens):
        return len(tokens) > 12

    def find_reasoning_end(self, tokens):
        return None


def reasoning():
    """The grammar is slow to compile, and applies only once the model has finished thinking."""

    def with_thinker(config):
        manager = StructuredOutputManager(config)
        manager.tokenizer = None
        setattr(manager, *(("reasoner_cls", Thinker) if hasattr(manager, "reasoner_cls") else ("reasoner", Thinker())))
        return manager

    with patch("vllm.v1.engine.core.StructuredOutputManager", with_thinker):
        core = build()
    manager, compiling = core.structured_output_manager, Future()
    manager.grammar_init = lambda request: setattr(request.structured_output_request, "grammar", compiling)
    manager.backend = SimpleNamespace(allocate_token_bitmask=lambda rows: torch.zeros(rows, 32, dtype=torch.int32))
    grammar = StructuredOutputsParams(regex="[0-9]+")
    grammar._backend = "xgrammar"
    submit(core, "thinks", range(10, 18), 9, {"structured_outputs": grammar})
    step(core, 3)
    compiling.set_result(EvenTokens())
    drain(core)


def worker_fault():
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    core = build(async_scheduling=True)
    submit(core, "a", range(10, 20), 9)
    step(core, 3)
    core.model_executor.while_running.append(fail)
    drain(core)


def connector_fault():
    core = with_connector()
    submit(core, "a", range(10, 20))
    core.scheduler.connector.fails = True
    drain(core)


def two_requests(core):
    submit(core, "first", range(10, 20))
    submit(core, "second", range(30, 40))
    drain(core)


def own_scheduler():
    two_requests(build(scheduler_cls="house_scheduler.NewestFirst"))


def plugin():
    import house_plugin

    try:
        two_requests(build())
    finally:
        house_plugin.Scheduler.add_request = house_plugin.original


def killed():
    core = build()
    submit(core, "a", range(10, 20), 50)
    step(core, 7)
    core.model_executor.while_running.append(lambda: os.kill(os.getpid(), signal.SIGKILL))
    drain(core)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            globals()[name]()
        except (AssertionError, RuntimeError, ConnectionError) as error:
            print(f"{name} died of {type(error).__name__}", flush=True)
