"""The hooks through which a feature puts its stand-ins into a replayed engine. `FeatureTap` has those that record."""

from collections.abc import Iterable
from typing import Any

from vllm_trace.engine.standins.link import Link
from vllm_trace.engine.tap.answers import FeatureTap
from vllm_trace.traces.events import Fields


class Feature(FeatureTap):
    """`header` is that of the recording which is replayed. It is empty for a scenario."""

    @staticmethod
    def describe(core: Any) -> Fields:
        """The feature's entries in a recording's header."""
        return {}

    @staticmethod
    def adapt_arguments(arguments: Fields) -> None:
        """Change the keyword arguments of vLLM's EngineArgs, before a config is made from them."""

    @staticmethod
    def replacements(link: Link, header: Fields) -> Iterable[tuple[Any, str, Any]]:
        """Names in vLLM to replace while the EngineCore is constructed, each as (owner, name, stand-in)."""
        return ()

    @staticmethod
    def start_worker(config: Any, kv_cache_config: Any, link: Link, header: Fields) -> Fields:
        """The workers are told to allocate their KV cache. Returns what they answer from then on, by method."""
        return {}

    @staticmethod
    def stand_in(core: Any, link: Link, header: Fields) -> None:
        """Change the EngineCore once it is constructed."""

    @staticmethod
    def restore(core: Any, link: Link) -> None:
        """A checkpoint has been put into the scheduler. Supply the objects that a checkpoint can't hold."""
