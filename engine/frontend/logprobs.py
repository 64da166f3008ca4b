"""Give the logprobs in the core's outputs values that follow from their tokens, so that a client's can be checked.

The engine core never reads them, and its own checks see to it that each row goes to the right request.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vllm_trace.engine.frontend.records import candidate
from vllm_trace.traces.events import PACKED_LOGPROBS


def fill_in(outputs: Any, prompts: Mapping[str, Sequence[int]], vocab_size: int) -> None:
    """`outputs` is the frontend's own copy of an EngineCoreOutputs, and `prompts` are by request."""
    if (packed := getattr(outputs, PACKED_LOGPROBS, None)) is not None:
        tokens, starts = [0] * len(packed.logprobs), packed.cu_num_generated_tokens
        for number, it in enumerate(outputs.outputs):
            start, stop = [*starts, len(tokens)][number : number + 2]
            tokens[start:stop] = [*it.new_token_ids, *tokens[start:stop]][: stop - start]
        setattr(outputs, PACKED_LOGPROBS, _filled(packed, tokens, vocab_size))
    for it in outputs.outputs:
        if getattr(it, "new_logprobs", None) is not None:
            it.new_logprobs = _filled(it.new_logprobs, it.new_token_ids, vocab_size)
        if (own := it.new_prompt_logprobs_tensors) is not None and it.request_id in prompts:
            it.new_prompt_logprobs_tensors = _filled(own, prompts[it.request_id], vocab_size)


def _filled(real: Any, tokens: Sequence[int], vocab_size: int) -> Any:
    """The rows are those of the last of the tokens."""
    rows, width = real[0].shape
    if not 0 < rows <= len(tokens):
        return real
    ids, values, ranks = candidate(np.array(tokens[-rows:])[:, None], np.arange(width)[None, :], vocab_size)
    arrays = [ids.astype(np.int32), values.astype(np.float32), ranks[:, 0].copy()]
    return type(real)(*(map(torch.from_numpy, arrays) if torch.is_tensor(real[0]) else arrays), *real[3:])
