"""Choose and build the model runners of an engine."""

from typing import TYPE_CHECKING, Any

from vllm_trace.engine.interface import KvGroup, LateCopies, StandInFailed
from vllm_trace.engine.replayed_code import RUNNERS
from vllm_trace.engine.source import has_v1_runner
from vllm_trace.engine.standins.blame import is_ours, wants_a_device
from vllm_trace.engine.standins.link import Link
from vllm_trace.engine.worker.config import parts_of, unsupported_feature
from vllm_trace.traces.errors import Cause
from vllm_trace.traces.events import Fields

if TYPE_CHECKING:
    from vllm_trace.engine.worker.pipeline import Pipeline


def default_facts(core: Any) -> Fields:
    """For an engine that never had a worker: the runner that its scheduler makes batches for."""
    v2 = not has_v1_runner() or getattr(core.scheduler, "use_v2_model_runner", False)
    return {"runner": RUNNERS["V2" if v2 else "V1"], "shares_objects": core.vllm_config.parallel_config.world_size == 1}


def build_worker(
    core: Any,
    link: Link,
    groups: tuple[KvGroup, ...],
    facts: Fields,
    late: LateCopies,
    *,
    is_restored: bool,
    is_made_up: bool,
) -> "Pipeline":
    runner = next((name for name, cls in RUNNERS.items() if cls == facts["runner"]), None)
    if runner is None:
        message = f"the recorded model runner, {facts['runner']}, is not one of vLLM's two GPU runners"
        raise StandInFailed(message, Cause.UNSUPPORTED, in_worker=True)
    if feature := unsupported_feature(core.vllm_config, core.scheduler.kv_cache_config, groups, runner):
        raise StandInFailed(f"the worker can't be replayed with {feature}", Cause.UNSUPPORTED, in_worker=True)
    try:
        from vllm_trace.engine.worker.pipeline import Pipeline
        from vllm_trace.engine.worker.runner import Setting

        setting = Setting(core, link, groups, facts, parts_of(core, is_restored=is_restored), is_made_up)
        if runner == "V1":
            from vllm_trace.engine.worker.v1 import V1Worker

            return Pipeline(V1Worker, setting, late)
        from vllm_trace.engine.worker.v2 import V2Worker

        return Pipeline(V2Worker, setting, late)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        is_refused = isinstance(error, ValueError) or (
            isinstance(error, NotImplementedError) and not wants_a_device(error)
        )
        if is_refused and not is_ours(error):
            message = f"the worker can't be replayed with these settings, which the {runner} runner refuses ({cause})"
            raise StandInFailed(message, Cause.UNSUPPORTED, in_worker=True) from error
        raise StandInFailed(
            f"this {runner} model runner can't be built on the CPU ({cause})", in_worker=True
        ) from error
