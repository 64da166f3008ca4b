"""Set-ups of real deployments that the recorder once got wrong. Each named one becomes a stream of the trace."""

import base64
import contextlib
import importlib
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

from bare_core import build, drain, step, submit  # isort: skip
import loop_core  # isort: skip
from stories import report, seeing_core, two_requests  # isort: skip

import numpy as np
import torch
from vllm.config import ECTransferConfig, KVEventsConfig, KVTransferConfig, ParallelConfig, VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine.core import DPEngineCoreProc, EngineShutdownState
from vllm.v1.outputs import LogprobsLists

NEWER = {"kv_connector": "NewerConnector", "kv_connector_module_path": "newer_connector", "kv_role": "kv_both"}
WATERMARK_KEY = 8_675_309_421


def adjusted(change):
    """Change the config once vLLM has checked it against the platform, which has no device here."""
    check = VllmConfig.__post_init__

    def check_and_change(config):
        check(config)
        change(config)

    return patch.object(VllmConfig, "__post_init__", check_and_change)


def tap_of(core):
    return core.add_request.func.__self__


def wait_until_a_checkpoint_is_wanted(core):
    """The packer asks for one once it has stored a gap."""
    deadline = time.monotonic() + 20
    while not tap_of(core).log.sink.flags[0] and time.monotonic() < deadline:
        time.sleep(0.01)


def credentials():
    from vllm.config.watermarking import WatermarkConfig

    def change(config):
        config.watermark_config = WatermarkConfig(key=WATERMARK_KEY)
        config.parallel_config.ray_runtime_env = {
            "env_vars": {"MLFLOW_TRACKING_TOKEN": "in-clear", "DB_PASS": "in-clear", "ANYTHING": "in-clear"},
            "pip": {"pip_install_options": ["--header=in-clear"]},
        }
        config.additional_config = {"buffer_size": 4096, "account": {"pin": WATERMARK_KEY}}

    with adjusted(change), patch.dict(os.environ, {"VLLM_HOUSE_LOGIN": "in-clear"}):
        two_requests(build())


def with_connector(transfer, make=build, **settings):
    return make(kv_transfer_config=KVTransferConfig(**transfer), max_model_len=256, **settings)


def kv_events():
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint="inproc://events")
    core = loop_core.build(kv_events_config=events)
    submit(core, "a", range(10, 50))
    loop_core.drain(core)


def junction():
    core = with_connector(NEWER)
    submit(core, "junction", range(10, 60))
    drain(core)


def multi_connector():
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    core = with_connector({**transfer, "kv_connector_extra_config": {"connectors": [NEWER]}})
    submit(core, "load", range(100, 140))
    step(core, 3)
    report(core, finished_recving={"load"})
    drain(core)


def nixl_producer():
    """NIXL's own scheduler side cuts the prompts, as for a Mamba model. It then takes a process checkpoint."""
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    transfer["kv_connector_extra_config"] = {"bidirectional_kv_xfer": True}
    with adjusted(lambda config: setattr(config.model_config, "enable_sleep_mode", True)):
        core = with_connector(transfer, loop_core.build, async_scheduling=True)
    core.scheduler.connector.connector_scheduler._num_prefill_backoff_tokens = lambda num_prompt_tokens: 1
    core.vllm_config.model_config.checkpoint_prepare_on_startup = True  # NIXL refuses one otherwise

    def to_a_decoder():
        return {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}

    submit(core, "tokens", range(100, 132), 4, to_a_decoder())
    submit(core, "embeds", None, 4, to_a_decoder(), prompt_embeds=torch.rand(32, 8))
    submit(core, "long", range(10, 20), 30)
    loop_core.turn(core, 4)
    loop_core.call(core, "checkpoint_prepare", "wait")
    submit(core, "too late", range(30, 40))
    loop_core.turn(core, 4)


def prefill_hold():
    """The peers' rows would have the policy decide; here its decision is put in as a step of the loop does."""
    with adjusted(lambda config: setattr(config.scheduler_config, "enable_prefill_hold", True)):
        core = build()
    submit(core, "decodes", range(10, 20), 12)
    step(core, 2)
    core.scheduler.prefill_hold.hold = True
    submit(core, "held", range(30, 60))
    step(core, 3)
    core.scheduler.update_dp_state([[0.0] * 7] * 2, all_idle=False)
    drain(core)


def early_resume():
    """A data-parallel rank is told to resume before its peers have agreed to pause."""

    def two_ranks(config):
        config.parallel_config.data_parallel_size = 2

    no_peers = patch.object(ParallelConfig, "stateless_init_dp_group", lambda *args, **kwargs: (None, None))
    with adjusted(two_ranks), no_peers:
        core = loop_core.build(DPEngineCoreProc)
    submit(core, "a", range(10, 20), 9)
    loop_core.turn(core, 2)
    loop_core.call(core, "pause_scheduler", "keep", False)
    loop_core.call(core, "resume_scheduler")
    loop_core.turn(core, 3)


def logprobs():
    core = build()
    submit(core, "a", range(10, 20), 2, {"logprobs": 2})
    lists = LogprobsLists(np.ones((1, 3), np.int32), np.ones((1, 3), np.float32), np.ones(1, np.int32))
    core.model_executor.extra_fields += [{"logprobs": lists}] * 2
    drain(core)


def kv_checksums():
    """One load arrives as it was sent, and one doesn't."""
    from vllm.distributed.kv_transfer.kv_checksum import checksum, scheduler

    with patch.object(checksum, "kv_checksum_platform_supported", lambda: True):
        core = with_connector({**NEWER, "enable_kv_checksum": True, "kv_load_failure_policy": "fail"})
    sums = np.array([2**63 + 5, 7], np.uint64)
    sent = scheduler.KVChecksumPayload(8, 32, {0: (1, 16, 0, sums * np.uint64(8))}).to_bytes()
    for number, name in enumerate(["load good", "load bad"]):
        params = {"do_remote_prefill": True, "kv_checksums": base64.b64encode(sent).decode()}
        submit(core, name, range(100 * number, 100 * number + 40), 4, {"extra_args": {"kv_transfer_params": params}})
    step(core, 4)
    for name, values in (("load good", sums), ("load bad", sums + np.uint64(1))):
        groups = {name: {0: checksum.KVChecksumGroup(0, [(1, 0)], values.reshape(2, 1))}}
        records = [checksum.KVChecksumRecord((0, 0, rank), groups, frozenset(), {0: 1}) for rank in range(8)]
        report(core, finished_recving={name}, kv_checksums=records)
    drain(core)


def with_fault_tolerance(core, upset):
    """Run vLLM's own busy loop and sentinel through one recovery. `upset` is called during the third batch."""
    sentinel = core.ft_sentinel
    sentinel.activate_cpu_group_timeouts = lambda: None

    def instruct(instruction):
        sentinel.handle_command(0, 1, {"instruction": instruction, "params": {}, "request_id": "round"})

    def retry():
        while sentinel.status_type.name != "UNHEALTHY":
            time.sleep(0.01)
        wait_until_a_checkpoint_is_wanted(core)
        instruct("retry")

    def end_when_idle():
        if not core.has_work():
            core.shutdown_state = EngineShutdownState.REQUESTED

    core._maybe_publish_request_counts = end_when_idle
    submit(core, "a", range(10, 20), 12)
    core.model_executor.while_running += [lambda: None, lambda: None, lambda: upset(instruct)]
    threading.Thread(target=retry, daemon=True).start()
    with contextlib.suppress(SystemExit):
        core.run_busy_loop()


def tolerant(config):
    config.parallel_config.enable_fault_tolerance = True


def deliberate_pause():
    with adjusted(tolerant):
        core = loop_core.build()
    with_fault_tolerance(core, lambda instruct: instruct("pause"))


def survived_fault():
    """After the recovery, an id is taken over with a batch in flight."""

    def fail(instruct):
        raise RuntimeError("NCCL error: a peer is gone")

    with adjusted(tolerant):
        core = loop_core.build(async_scheduling=True)
    with_fault_tolerance(core, fail)
    submit(core, "reused", range(100, 108))
    loop_core.turn(core)
    core.abort_requests(["reused"])
    submit(core, "reused", range(200, 260))
    loop_core.drain(core)


def make_a_gap(core):
    """The engine's next turn, or request from its frontend, begins with a checkpoint of the server's own."""
    tap_of(core).log.break_off("a test made it")
    wait_until_a_checkpoint_is_wanted(core)


def salts_and_embeddings():
    """Each request after the checkpoint hits blocks from before it, of a finished request or a live one."""
    core = build(async_scheduling=True)
    embeds = torch.rand(40, 8)

    def send(suffix):
        submit(core, f"salted {suffix}", range(100, 150), 3, cache_salt="the tenant's own")
        submit(core, f"embeds {suffix}", None, 3, prompt_embeds=embeds)

    send("before")
    drain(core)
    submit(core, "short", range(200, 210), 12, cache_salt="the tenant's own")
    short = core.scheduler.requests["short"]
    step(core, 3)
    make_a_gap(core)
    drain(core)
    send("after")
    submit(core, "next turn", [*short.all_token_ids, 7], cache_salt="the tenant's own")
    submit(core, "other tenant", range(100, 150), 3, cache_salt="another")
    drain(core)


def asleep():
    core = loop_core.build(async_scheduling=True)
    submit(core, "a", range(10, 30), 9)
    loop_core.turn(core, 3)
    loop_core.call(core, "sleep", 1, "keep")
    loop_core.turn(core, 3)
    make_a_gap(core)
    loop_core.call(core, "wake_up", ["weights"])
    loop_core.turn(core, 2)
    loop_core.call(core, "wake_up", ["kv_cache"])
    loop_core.drain(core)


def draining():
    """The pause returns, and clears the cache, only once the running request has finished."""
    core = loop_core.build()
    submit(core, "a", range(10, 50), 9)
    loop_core.turn(core, 2)
    loop_core.call(core, "pause_scheduler", "wait", True)
    make_a_gap(core)
    loop_core.turn(core, 10)
    loop_core.call(core, "resume_scheduler")
    submit(core, "misses", range(10, 50), 2)
    loop_core.drain(core)


def encoder_cache_connector():
    """vLLM's own, which finds an encoder's output in a folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stored").mkdir()
        Path(folder, "stored/encoder_cache.safetensors").touch()
        config = {"ec_connector": "ECExampleConnector", "ec_connector_extra_config": {"shared_storage_path": folder}}
        core = seeing_core(ec_transfer_config=ECTransferConfig(ec_role="ec_consumer", **config))
        for image in ("stored", "new"):
            feature = MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset=2, length=20))
            submit(core, image, [7] * 40, mm_features=[feature])
        drain(core)


def next_release():
    """It changes vLLM's classes, so it needs a process of its own."""
    importlib.import_module("standalone.next_release")
    core = with_connector(NEWER, max_num_seqs=1)
    submit(core, "first", range(10, 20))
    submit(core, "urgent", range(30, 40))
    drain(core)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
