"""Turn what the frontend gives a client, or raises, into the records of `records.py`."""

from typing import Any

from vllm_trace.engine.frontend.records import Piece, Read, Threw
from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.standins.blame import is_a_lack_of_ours, where_in_vllm


def as_read(client: int, output: Any) -> Read:
    pieces = [
        Piece(
            *(it.index, it.text, list(it.token_ids), it.finish_reason, it.stop_reason),
            None if it.logprobs is None else len(it.logprobs),
        )
        for it in output.outputs
    ]
    counts = len(output.prompt_token_ids or ()), output.num_cached_tokens or 0
    return Read(client, output.request_id, pieces, output.finished, *counts)


def told(error: BaseException) -> Threw:
    if not isinstance(error, Exception):
        raise error
    if is_a_lack_of_ours(error):
        raise StandInFailed(f"the frontend met {type(error).__name__}: {error}") from error
    return Threw(type(error).__name__, where_in_vllm(error) or "the frontend", " ".join(str(error).split())[:300])
