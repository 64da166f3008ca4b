"""Name what this vLLM has that the tap has never heard of, and no general rule records.

Such a thing may be harmless. If it does bear on scheduling, a replay diverges where it first did.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from vllm_trace.engine import source
from vllm_trace.engine.serde import graph
from vllm_trace.traces import calls
from vllm_trace.traces.events import EC_CONNECTOR

_REQUEST_TYPES = ("ADD", "ABORT", "UTILITY", "START_DP_WAVE", "EXECUTOR_FAILED", "WAKEUP", "FT_PAUSE")
_OUTPUT_FIELDS = (
    *("outputs", "finished_requests", "packed_logprobs", "utility_output", "scheduler_stats", "timestamp"),
    *("engine_index", "start_wave", "wave_complete", "weight_version"),
)
_SCHEDULER_METHODS = {
    "add_request": ("request",),
    "schedule": ("throttle_prefills",),
    "update_from_output": ("scheduler_output", "model_runner_output"),
    "update_draft_token_ids": ("draft_token_ids",),
    "update_draft_token_ids_in_output": ("draft_token_ids", "scheduler_output"),
    "finish_requests": ("request_ids", "finished_status"),
    "set_pause_state": ("pause_state",),
    "reset_prefix_cache": ("reset_running_requests", "reset_connector"),
    "reset_encoder_cache": (),
    "collect_dp_state": (),
    "update_dp_state": ("scheduler_states", "all_idle"),
    "make_stats": (),
    "shutdown": (),
}
"""With their parameters."""
_CORE_METHODS = (
    *calls.SCHEDULING_CALLS,
    *("add_request", "abort_requests", "step", "step_with_batch_queue", "post_step", "run_busy_loop", "shutdown"),
    *("execute_dummy_batch", "log_error_detail", "run_engine_core", "run"),
)
_REACHES_THE_SCHEDULER = {"scheduler", "add_request", "abort_requests", *calls.SCHEDULING_CALLS} - {calls.DUMMY_BATCH}
_ONLY_READS = ("_", "get_", "has_", "is_", "should_")


def unrecorded_inputs(core: Any) -> list[str]:
    """Names such as `EngineCoreRequestType.MIGRATE` or `Scheduler.schedule(deadline)`, for a built EngineCore."""
    return sorted({*_in_messages(), *_in_the_interface(), *_in_the_core(core), *_in_the_scheduler(core.scheduler)})


def _in_messages() -> Iterator[str]:
    from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType

    yield from (f"EngineCoreRequestType.{it.name}" for it in EngineCoreRequestType if it.name not in _REQUEST_TYPES)
    yield from (f"EngineCoreOutputs.{it}" for it in EngineCoreOutputs.__struct_fields__ if it not in _OUTPUT_FIELDS)


def _public_methods(cls: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and not name.startswith(_ONLY_READS):
            yield name, inspect.unwrap(member)


def _in_the_interface() -> Iterator[str]:
    from vllm.v1.core.sched.interface import SchedulerInterface

    for name, function in _public_methods(SchedulerInterface):
        if name not in _SCHEDULER_METHODS:
            yield f"Scheduler.{name}"
            continue
        parameters = list(inspect.signature(function).parameters)[1:]
        yield from (f"Scheduler.{name}({it})" for it in parameters if it not in _SCHEDULER_METHODS[name])


def _in_the_core(core: Any) -> Iterator[str]:
    """A frontend can call any public method as a utility call."""
    for cls in type(core).__mro__:
        for name, function in _public_methods(cls):
            if name not in _CORE_METHODS and _REACHES_THE_SCHEDULER.intersection(source.names_in(function.__code__)):
                yield f"EngineCore.{name}"


def _in_the_scheduler(scheduler: Any) -> Iterator[str]:
    """An object that is neither bookkeeping nor set-up may talk to the outside world, as other connectors do."""
    for name, value in vars(scheduler).items():
        if value is not None and (
            (name.endswith("_connector") and name != EC_CONNECTOR) or not graph.can_hold(name, value)
        ):
            yield f"Scheduler.{name}"
