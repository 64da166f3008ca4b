"""Build the engine of a scenario, or of a recording: as it was recorded, or carried to other code."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import vllm

from vllm_trace.engine import source
from vllm_trace.engine.config import carry
from vllm_trace.engine.config.recorded import recorded_switches, restore_core
from vllm_trace.engine.config.scenario import scenario_core
from vllm_trace.engine.header import describe, settings
from vllm_trace.engine.interface import Setup
from vllm_trace.engine.ranks.rank import Rank, new_ranks
from vllm_trace.engine.running import RunningEngine
from vllm_trace.engine.standins.blame import is_a_lack_of_ours
from vllm_trace.engine.standins.link import Link
from vllm_trace.engine.worker.build import default_facts
from vllm_trace.traces.errors import CannotJudge, NotInThisVllm, TraceError, Unsupported
from vllm_trace.traces.events import HAS_REPLAY_TIMES, Fields
from vllm_trace.traces.scenario import connectors, recorded_connector
from vllm_trace.traces.scenario.schema import Scenario

_KEPT_WHEN_CARRIED = ("reasoner", "data_parallel", "connector", "title", "steps_before", "redacted", HAS_REPLAY_TIMES)
_NO_GROUPS = "disable_hybrid_kv_cache_manager"
_REFUSALS = (ValueError, NotImplementedError, AssertionError)
"""How vLLM turns down a combination of settings."""


def scenario_engines(scenario: Scenario, stack: ExitStack, *, quick: bool = False) -> list[RunningEngine]:
    """In the order of `engine_names`. The stack ends their threads, and a frontend's tasks.

    A `quick` engine may share its config with others, and its run can't be saved.
    """
    cluster = _cluster(stack) if scenario.connector else None

    ranks = iter(new_ranks(scenario.ranks, stack, has_coordinator=not scenario.offline) if scenario.ranks > 1 else ())

    def build(name: str | None, link: Link) -> RunningEngine:
        link.rank = next(ranks, None)
        if cluster is not None:
            _give_a_machine(link, cluster, connectors.names(scenario), name)
        core, header, spec = scenario_core(scenario, link, quick=quick)
        if scenario.frontend:
            from vllm_trace.engine.frontend.server import Frontend  # it takes long to import, and few runs need it

            link.frontend = stack.enter_context(closing(Frontend(spec, core)))
        return RunningEngine(core, link, header)

    names: list[str | None] = [*connectors.engine_names(scenario)] or [None]
    return [_built(functools.partial(build, name), {}, f"can't run {scenario.name}") for name in names]


def _cluster(stack: ExitStack) -> Any:
    from vllm_trace.engine.connectors.outside.machine import Cluster  # few runs need it

    stack.callback((cluster := Cluster()).threads.close)
    return cluster


def _give_a_machine(link: Link, cluster: Any, connector_names: list[str], name: str | None = None) -> None:
    from vllm_trace.engine.connectors.outside.modules import prepare

    link.machine = cluster.machine(name)
    prepare(connector_names, link.machine)


def restored_engine(
    header: Fields, *, verify: bool, real_connector: ExitStack | None = None, rank: Rank | None = None
) -> RunningEngine:
    """With `verify`, the scheduler must arrive at the settings that the recorded one had.

    Given a stack to clean up on, the scheduler's side of the recorded connector runs. Given a `rank`, the engine
    runs in lockstep with its peers.
    """

    def build(link: Link) -> RunningEngine:
        link.rank = rank
        if real_connector is not None and (own := recorded_connector.from_a_header(header)):
            _give_a_machine(link, _cluster(real_connector), connectors.names_in(own))
            link.reruns_the_connector = True
        core = restore_core(header, link)
        now = settings(core)
        for name, value in header["settings"].items():
            if verify and now.get(name, value) != value:
                raise CannotJudge(
                    f"the recorded config was not restored faithfully: {name} was {value} "
                    f"and is now {now[name]}. Unless the trace was edited, this is a bug in vllm-trace."
                )
        current = {"vllm": vllm.__version__, "fingerprint": source.fingerprint(), "settings": now}
        return RunningEngine(core, link, {**header, **current})

    return _built(build, recorded_switches(header), "can't rebuild the recorded engine")


def restored_ranks(headers: Sequence[Fields], stack: ExitStack) -> list[RunningEngine]:
    """The engines of all data-parallel ranks, in their order, to run in lockstep."""
    parallel = headers[0]["config"]["fields"]["parallel_config"]["fields"]
    has_coordinator = bool(headers[0]["reports_finished"] or parallel.get("data_parallel_external_lb"))
    ranks = new_ranks(len(headers), stack, has_coordinator=has_coordinator)
    return [restored_engine(header, verify=True, rank=rank) for header, rank in zip(headers, ranks, strict=True)]


def carried_engine(header: Fields, setup: Setup, real_connector: ExitStack | None = None) -> RunningEngine:
    """For a release whose config classes differ from the recorded ones, or to run both sides of an offloader."""
    own = setup.connector if real_connector else None
    if own is not None:
        is_simple = [(it.kind, it.window) for it in setup.layers] == [("full", None)]
        setup = replace(setup, settings=setup.settings | {"kv_transfer_config": own, _NO_GROUPS: is_simple})

    def build(link: Link) -> RunningEngine:
        if real_connector is not None and own is not None:
            _give_a_machine(link, _cluster(real_connector), connectors.names_in(own))
        core, notes = carry.carried(setup, functools.partial(restore_core, header, link))
        kept = {key: it for key, it in header.items() if key in _KEPT_WHEN_CARRIED and not (own and key == "connector")}
        engine = RunningEngine(core, link, {**describe(core, _worker_facts(header, core)), **kept})
        engine.notes = notes
        return engine

    engine = _built(build, recorded_switches(header), "can't run the recorded engine")
    wanted = sorted((it.block_size, it.window or 0) for it in setup.layers), setup.settings["num_gpu_blocks_override"]
    got = sorted((size, window or 0) for _, size, window in engine.probe.layers), engine.probe.limits.num_blocks
    if got != wanted:
        raise CannotJudge(
            f"vLLM {vllm.__version__} lays out the recorded KV cache otherwise: its groups' block sizes and "
            f"windows, and its number of blocks, are {got}, not {wanted}."
        )
    return engine


def _worker_facts(header: Fields, core: Any) -> Fields:
    """Kernel block sizes go by group, and the groups may now come in another order."""
    facts = {**(header.get("worker") or {}), "runner": default_facts(core)["runner"]}
    if len(set(facts.get("kernel_block_sizes") or ())) > 1:
        del facts["kernel_block_sizes"]
    return facts


def _built(build: Callable[[Link], RunningEngine], switches: dict[str, str], failing: str) -> RunningEngine:
    """The process's environment is left as it was. The engine keeps what it needs of it."""
    before = dict(os.environ)
    try:
        try:
            os.environ.update(switches)
            engine = build(Link())
        finally:
            changed = _put_back(before)
    except TraceError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split("For further information")[0].split())[:500]
        is_refused = isinstance(error, _REFUSALS) and not is_a_lack_of_ours(error)
        kind = Unsupported if is_refused or isinstance(error, NotInThisVllm) else CannotJudge
        raise kind(f"vLLM {vllm.__version__} {failing}: {type(error).__name__}: {cause}") from error
    engine.switches = changed
    return engine


def _put_back(before: dict[str, str]) -> dict[str, str]:
    """Returns the variables that had been set. mock.patch.dict would rewrite all, for every case of a search."""
    now = dict(os.environ)
    for name in now.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - now.items())
    return dict(now.items() - before.items())
