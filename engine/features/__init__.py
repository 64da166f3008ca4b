"""The ways in which something outside the engine core takes part in scheduling, with one module for each.

A feature's module says how its answers are recorded in a live server, and what stands in for it in a replay. The
module of the same name in `replayer/features/` decides what that stand-in answers. Live servers import this package,
so the rules of `engine/tap/` hold here too.
"""

from vllm_trace.engine.features.base import Feature
from vllm_trace.engine.features.data_parallel import DataParallel
from vllm_trace.engine.features.ec_connector import EcConnector
from vllm_trace.engine.features.kv_connector import KvConnector
from vllm_trace.engine.features.structured_output import StructuredOutput

FEATURES: tuple[type[Feature], ...] = (KvConnector, EcConnector, StructuredOutput, DataParallel)
