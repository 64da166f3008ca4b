"""Give a model output logprobs that can be told apart, and see where the scheduler puts them.

A trace holds only their shapes, and the scheduler never reads their values. So each row can hold its own number.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from vllm_trace.engine.interface import WANTED_LOGPROBS, WANTED_PROMPT_LOGPROBS
from vllm_trace.engine.scores import Routed
from vllm_trace.engine.standins.link import ours
from vllm_trace.traces.events import PACKED_LOGPROBS, Fields


def blank_logprobs(fields: Fields, tokens: list[list[int]]) -> Fields:
    """The fields of a ModelRunnerOutput for what a driver has asked for, laid out as by a worker."""
    made: Fields = {}
    if (count := fields.get(WANTED_LOGPROBS)) is not None:
        starts = list(itertools.accumulate((max(len(it), 1) for it in tokens), initial=0))
        columns = [it.numpy() for it in _blank(starts[-1], count)]
        made["logprobs"] = LogprobsLists(*columns, starts if starts[-1] > len(tokens) else None)
    if prompts := fields.get(WANTED_PROMPT_LOGPROBS):
        made["prompt_logprobs_dict"] = {key: LogprobsTensors(*_blank(*size)) for key, size in prompts.items()}
    return made


def _blank(rows: int, count: int) -> list[Any]:
    shapes = ((torch.int32, (rows, count + 1)), (torch.float32, (rows, count + 1)), (torch.int64, (rows,)))
    return [torch.zeros((), dtype=dtype).expand(shape) for dtype, shape in shapes]


def watch_logprobs(scheduler: Any, callback: Callable[[list[Routed]], None]) -> None:
    """Call back after each `update_from_output` that was given logprobs."""
    update = scheduler.update_from_output

    @ours
    def tell(output: Any, messages: Any) -> None:
        callback([it for message in messages.values() for it in _routed(output, message)])

    def update_and_tell(scheduler_output: Any, model_runner_output: Any) -> Any:
        is_marked = _mark(model_runner_output)
        messages = update(scheduler_output, model_runner_output)
        if is_marked:
            tell(model_runner_output, messages)
        return messages

    scheduler.update_from_output = update_and_tell


@ours
def _mark(output: Any) -> bool:
    lists, prompts = output.logprobs, output.prompt_logprobs_dict or {}
    if lists is None and not prompts:
        return False
    # A fork may keep them in other forms.
    if not all(isinstance(it, np.ndarray) for it in (lists or ())[:3]):
        return False
    if not all(isinstance(it, LogprobsTensors) and torch.is_tensor(it.logprobs) for it in prompts.values()):
        return False
    if lists is not None:
        numbered = [np.broadcast_to(np.arange(len(it), dtype=it.dtype), it.shape[::-1]).T for it in lists[:3]]
        output.logprobs = type(lists)(*numbered, *lists[3:])
    for number, (request_id, own) in enumerate(prompts.items()):
        prompts[request_id] = own._replace(logprobs=own.logprobs.new_full((), number).expand(own.logprobs.shape))
    return True


def _routed(output: Any, message: Any) -> Iterator[Routed]:
    lists, packed, prompts = output.logprobs, getattr(message, PACKED_LOGPROBS, None), output.prompt_logprobs_dict or {}
    rows = getattr(output, "req_id_to_index", None) or {it: row for row, it in enumerate(output.req_ids)}
    for number, it in enumerate(message.outputs):
        if it.request_id not in rows or not it.new_token_ids:
            continue
        own, row = None, rows[it.request_id]
        if lists is not None:
            first = row if lists.cu_num_generated_tokens is None else lists.cu_num_generated_tokens[row]
            own = list(range(first, first + len(it.new_token_ids)))
        got = _numbers(getattr(it, "new_logprobs", None), slice(None))
        if packed is not None:
            start, end = [*packed.cu_num_generated_tokens[number : number + 2], None, None][:2]
            got = [] if start is None else _numbers(packed, slice(start, end))
        whose, given = None, it.new_prompt_logprobs_tensors
        if given is not None:
            whose = list(prompts)[int(given.logprobs[0, 0])] if len(given.logprobs) else it.request_id
        yield Routed(it.request_id, own, got, it.request_id in prompts, whose)


def _numbers(lists: Any, rows: slice) -> list[int]:
    """A row whose ids, values and rank don't belong together has the number -1."""
    if lists is None:
        return []
    columns = [np.atleast_2d(it[rows].T)[0].tolist() for it in lists[:3]]
    return [int(ids) if ids == values == rank else -1 for ids, values, rank in itertools.zip_longest(*columns)]
