"""Optional parts of vLLM that a scenario can use, with one module for each. `base.py` lists what a feature supplies.

The drivers, the checks, `trace fuzz`, `trace shrink` and `trace export` reach them through `FEATURES`. A feature
that records answers of the outside world has a module of the same name in `engine/features/`.
"""

from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.features.cache_reset import CacheReset
from vllm_trace.replayer.features.ec_connector import EcConnector
from vllm_trace.replayer.features.frontend.feature import Frontend
from vllm_trace.replayer.features.images import Images
from vllm_trace.replayer.features.isolation import Adapters, Embeddings, Salts
from vllm_trace.replayer.features.kv_connector import KvConnector
from vllm_trace.replayer.features.padding import Padding
from vllm_trace.replayer.features.pauses import Pauses
from vllm_trace.replayer.features.pipeline import Pipeline
from vllm_trace.replayer.features.ranks import DataParallel
from vllm_trace.replayer.features.real_connectors.one_engine import (
    LmCache,
    MooncakeStore,
    MultiConnector,
    Offloading,
    SimpleOffloading,
    Tiers,
)
from vllm_trace.replayer.features.real_connectors.tensor_parallel import TensorParallel
from vllm_trace.replayer.features.real_connectors.two_engines import NixlPull, NixlPush
from vllm_trace.replayer.features.sampling.feature import ChosenLogprobs, Logprobs, Sampling
from vllm_trace.replayer.features.stops import Stops
from vllm_trace.replayer.features.structured_output import StructuredOutput
from vllm_trace.replayer.features.tuning import Tuning

FEATURES: tuple[Feature, ...] = (
    *(KvConnector(), Pauses(), CacheReset(), StructuredOutput()),
    *(Stops(), Salts(), Adapters(), Images(), Embeddings()),
    *(Sampling(), Logprobs(), ChosenLogprobs(), Padding(), Pipeline(), Tuning()),
    *(Offloading(), SimpleOffloading(), MooncakeStore(), LmCache(), MultiConnector(), NixlPull(), NixlPush(), Tiers()),
    *(EcConnector(), Frontend(), DataParallel(), TensorParallel()),
)
"""Their order decides which cases a seed of `trace fuzz` gives."""
STOCK_SAMPLING = {name: stock for it in FEATURES for name, stock in it.stock_sampling.items()}

_BY_PREFIX = {it.answer_prefix: it for it in FEATURES if it.answer_prefix}
_NO_FEATURE = Feature()


def feature_of(answer_name: str) -> Feature:
    """The feature that an answer such as `connector.request_finished` belongs to."""
    return _BY_PREFIX.get(answer_name.partition(".")[0], _NO_FEATURE)
