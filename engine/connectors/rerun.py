"""Run the scheduler's side of the connector that a recording names, in place of its recorded answers.

The workers' reports come from the trace. The tap records the answers again, so an exact replay compares them.
"""

import contextlib
import importlib
from typing import Any

import vllm.config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_trace.engine.standins.link import Link, ours
from vllm_trace.traces import events as ev
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.scenario import connectors, recorded_connector

_OF_THE_MACHINE = ("remote_host", "remote_port", "remote_blocks_expiry_time", "remote_registration_generation")
"""The keys of `kv_transfer_params` that come from the recorded engine's address, clock and handshake."""
_MOST_CPU_BLOCKS = 2**22
_PAGE = 4096


def scheduler_side(config: Any, role: Any, kv_cache_config: Any, link: Link, header: ev.Fields) -> Any:
    own = recorded_connector.from_a_header(header)
    assert own is not None
    _refuse_a_huge_tier(own, config, kv_cache_config)
    identity = {"engine_id": config.kv_transfer_config.engine_id, "kv_buffer_device": "cpu"}
    config.kv_transfer_config = vllm.config.KVTransferConfig(**own, **identity)
    connector = KVConnectorFactory.get_connector_class(config.kv_transfer_config)(config, role, kv_cache_config)
    for name in ("request_finished", "request_finished_all_groups"):
        if hasattr(connector, name):
            setattr(connector, name, _as_on_the_recorded_machine(getattr(connector, name), link))
    return connector


def _as_on_the_recorded_machine(finished: Any, link: Link) -> Any:
    def request_finished(request: Any, *args: Any, **kwargs: Any) -> Any:
        keeps_blocks, params = finished(request, *args, **kwargs)
        if params:
            _, recorded = ours(link.ask)(ev.REQUEST_FINISHED, request.request_id).get("value", (None, None))
            params.update({key: recorded[key] for key in _OF_THE_MACHINE if key in params and key in (recorded or ())})
        return keeps_blocks, params

    return request_finished


def for_the_stand_in(own: ev.Fields, config: Any, kv_cache_config: Any) -> ev.Fields:
    """The recorded kv_transfer_config, with a CPU tier that holds as many of the stand-in model's blocks."""
    _refuse_a_huge_tier(own, config, kv_cache_config)
    extra = dict(own[connectors.EXTRA_CONFIG])
    if connectors.CHILDREN in extra:
        extra[connectors.CHILDREN] = [
            for_the_stand_in(it, config, kv_cache_config) for it in extra[connectors.CHILDREN]
        ]
    if capacity := extra.get(connectors.CAPACITY):
        recorded = _bytes_of_a_block(config, kv_cache_config)
        small = config.cache_config.block_size * connectors.TOKEN_BYTES
        if _rounds_up_to_pages(own["kv_connector"]):
            recorded, small = (-(-it // _PAGE) * _PAGE for it in (recorded, small))
        extra[connectors.CAPACITY] = max(capacity // recorded, 1) * small
    return {**own, connectors.EXTRA_CONFIG: extra}


def _refuse_a_huge_tier(own: ev.Fields, config: Any, kv_cache_config: Any) -> None:
    for capacity in filter(None, (it.get(connectors.CAPACITY) for it in connectors.extra_configs(own).values())):
        if capacity // _bytes_of_a_block(config, kv_cache_config) > _MOST_CPU_BLOCKS:
            raise CannotJudge(f"its CPU tier has over {_MOST_CPU_BLOCKS:,} blocks")


def _bytes_of_a_block(config: Any, kv_cache_config: Any) -> int:
    """Over all workers."""
    groups = kv_cache_config.kv_cache_groups
    sizes = (
        getattr(it, "page_size_bytes", 0) or it.kv_cache_spec.page_size_bytes * len(it.layer_names) for it in groups
    )
    return int(max(sizes) * config.parallel_config.world_size)


def _rounds_up_to_pages(connector: str) -> bool:
    with contextlib.suppress(ImportError):
        spec = importlib.import_module("vllm.v1.kv_offload.cpu.spec").CPUOffloadingSpec
        return connector == connectors.OFFLOADING and getattr(spec, "BLOCK_SIZE_ALIGNMENT", 1) > 1
    return False
