"""Read what a KV cache group of Mamba state holds. Releases keep that in different places."""

from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec

from vllm_trace.traces.scenario.schema import GDN


def spec_of(group: Any) -> Any:
    """That of a KV cache group's first layer, of whichever kind."""
    return next(iter(group.kv_cache_specs.values()), None) if hasattr(group, "kv_cache_specs") else group.kv_cache_spec


def state_spec(group: Any) -> Any:
    """Its MambaSpec. None for a group with attention."""
    return spec if isinstance(spec := spec_of(group), MambaSpec) else None


def kind_of(spec: Any) -> str:
    """As a scenario's `mamba_type` names it."""
    name = str(getattr(spec.mamba_type, "name", spec.mamba_type)).lower()
    return GDN if name in ("gdn_attn", "gdn_attention") else name


def checkpoint_alignment(group: Any) -> int | None:
    """None unless its layers save states from inside a chunk."""
    params = getattr(getattr(group, "manager_config", None), "params", None) or state_spec(group)
    return getattr(params, "prefill_checkpoint_alignment", None)
