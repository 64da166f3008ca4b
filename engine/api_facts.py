"""How the loaded vLLM spells the few things that an exported scheduler test can't leave to it."""

from vllm.v1.attention.backends import utils as attention_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from vllm_trace.engine.source import has_v1_runner, names_read


def api_facts() -> set[str]:
    """The names of those sections of `replayer/vllm_test/template.txt` that this vLLM needs."""
    facts = {
        "layer_configs": hasattr(FullAttentionManager, "layer_config"),
        "asks_for_layer_configs": hasattr(Executor, "get_kv_cache_layer_configs"),
        "layouts": hasattr(attention_utils, "KVCacheLayout"),
        "extensible": "extensible_kv_cache_unsupported_reason" in {*names_read(), *dir(Executor)},
        "rows": "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__,
        "v2": not has_v1_runner(),
    }
    return {name for name, holds in facts.items() if holds}
