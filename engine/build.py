"""Build the engine of a scenario, or of a recording: as it was recorded, or carried to other code."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import vllm

from vllm_trace.engine import source
from vllm_trace.engine.config import carry
from vllm_trace.engine.config import recorded as restore
from vllm_trace.engine.config import scenario as invent
from vllm_trace.engine.interface import BuildFailed, Setup
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.standins.blame import is_a_lack_of_ours
from vllm_trace.engine.standins.link import Link, environment
from vllm_trace.engine.tap.header import describe, settings
from vllm_trace.engine.worker.build import default_facts
from vllm_trace.traces.errors import CannotJudge, TraceError
from vllm_trace.traces.events import Fields
from vllm_trace.traces.scenario.schema import Scenario

_KEPT_WHEN_CARRIED = ("reasoner", "data_parallel", "connector", "title", "steps_before", "redacted")
_REFUSALS = (ValueError, NotImplementedError, AssertionError)
"""How vLLM turns down a combination of settings."""


@contextlib.contextmanager
def scenario_engine(scenario: Scenario, *, quick: bool = False) -> Iterator[RunningEngine]:
    link = Link()
    with environment():
        with _explaining(f"can't run {scenario.name}"):
            core, header = invent.invent_core(scenario, link, quick=quick)
            engine = RunningEngine(core, link, header)
        yield engine


@contextlib.contextmanager
def restored_engine(header: Fields, code: Sequence[Any], *, verify: bool) -> Iterator[RunningEngine]:
    """With `verify`, the scheduler must arrive at the settings that the recorded one had."""
    link = Link()
    with contextlib.ExitStack() as stack:
        with _explaining("can't rebuild the recorded engine"):
            stack.enter_context(environment(restore.recorded_switches(header)))
            core = restore.restore_core(header, link, code)
            now = settings(core)
            differing = [name for name, value in header["settings"].items() if now.get(name, value) != value]
            current = {"vllm": vllm.__version__, "fingerprint": source.fingerprint(), "settings": now}
            engine = RunningEngine(core, link, {**header, **current})
        if verify and differing:
            name = differing[0]
            raise CannotJudge(
                f"the recorded config was not restored faithfully: {name} was {header['settings'][name]} "
                f"and is now {now[name]}. Unless the trace was edited, this is a bug in vllm-trace."
            )
        yield engine


@contextlib.contextmanager
def carried_engine(header: Fields, code: Sequence[Any], setup: Setup) -> Iterator[RunningEngine]:
    link = Link()
    with contextlib.ExitStack() as stack:
        with _explaining("can't run the recorded engine"):
            stack.enter_context(environment(restore.recorded_switches(header)))
            core, notes = carry.carried(setup, functools.partial(restore.restore_core, header, link, code))
            kept = {key: it for key, it in header.items() if key in _KEPT_WHEN_CARRIED}
            engine = RunningEngine(core, link, {**describe(core, _worker_facts(header, core)), **kept})
        engine.notes = notes
        wanted = (
            sorted((it.block_size, it.window or 0) for it in setup.layers),
            setup.settings["num_gpu_blocks_override"],
        )
        got = sorted((size, window or 0) for _, size, window in engine.probe.layers), engine.probe.limits.num_blocks
        if got != wanted:
            raise CannotJudge(
                f"vLLM {vllm.__version__} lays out the recorded KV cache otherwise: its groups' block sizes and "
                f"windows, and its number of blocks, are {got}, not {wanted}."
            )
        yield engine


def _worker_facts(header: Fields, core: Any) -> Fields:
    """Kernel block sizes go by group, and the groups may now come in another order."""
    facts = {**(header.get("worker") or {}), "runner": default_facts(core)["runner"]}
    if len(set(facts.get("kernel_block_sizes") or ())) > 1:
        del facts["kernel_block_sizes"]
    return facts


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("For further information")[0].split())[:500]
        is_a_refusal = isinstance(error, _REFUSALS) and not is_a_lack_of_ours(error)
        kind = CannotJudge if is_a_refusal else BuildFailed
        raise kind(f"vLLM {vllm.__version__} {what}: {type(error).__name__}: {cause}") from error
