"""Turn what the frontend takes from the core, gives a client, or raises, into the records of `records.py`."""

from typing import Any

from vllm_trace.engine.frontend.records import Logprobs, Piece, Read, Taken, Threw
from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.standins.blame import is_a_lack_of_ours, where_in_vllm


def as_taken(output: Any) -> Taken:
    """Of an EngineCoreOutput. Older releases have the counts of a prefill in the output itself."""
    reason = None if output.finish_reason is None else str(output.finish_reason)
    prefill = getattr(output, "prefill_stats", output)
    external = None if prefill is output else getattr(prefill, "num_external_cached_tokens", 0)
    return Taken(
        *(output.request_id, list(output.new_token_ids), reason, output.stop_reason),
        cached=(getattr(prefill, "num_cached_tokens", 0), external),
        preemptions=sum(it.type.name == "PREEMPTED" for it in output.events or ()),
        has_prompt_logprobs=output.new_prompt_logprobs_tensors is not None,
    )


def as_read(client: int, output: Any) -> Read:
    """Of a RequestOutput."""
    counts = len(output.prompt_token_ids or ()), output.num_cached_tokens or 0
    of_the_prompt = [_logprobs(it) if it else None for it in output.prompt_logprobs or ()]
    return Read(client, output.request_id, list(map(_piece, output.outputs)), output.finished, *counts, of_the_prompt)


def _piece(it: Any) -> Piece:
    spans = getattr(it, "weight_versions", None)
    return Piece(
        *(it.index, it.text, list(it.token_ids), it.finish_reason, it.stop_reason),
        logprobs=None if it.logprobs is None else list(map(_logprobs, it.logprobs)),
        cumulative_logprob=it.cumulative_logprob,
        spans=None if spans is None else [(span.start, span.end) for span in spans],
    )


def _logprobs(position: Any) -> Logprobs:
    return {token: (it.logprob, it.rank, it.decoded_token) for token, it in position.items()}


def told(error: BaseException) -> Threw:
    if not isinstance(error, Exception):
        raise error
    if is_a_lack_of_ours(error):
        raise StandInFailed(f"the frontend met {type(error).__name__}: {error}") from error
    return Threw(type(error).__name__, where_in_vllm(error) or "the frontend", " ".join(str(error).split())[:300])
