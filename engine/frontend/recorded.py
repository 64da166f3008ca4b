"""Run one recorded client through vLLM's output processor again, with the model's own tokenizer."""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerFast
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.engine.parallel_sampling import ParentRequest

from vllm_trace.engine.frontend.records import Aborted, News, Taken
from vllm_trace.engine.frontend.telling import as_read, told
from vllm_trace.engine.serde.thaw import engine_core_request
from vllm_trace.engine.tap.clients import ClientsTap
from vllm_trace.traces import events as ev


@functools.lru_cache(2)
def load_tokenizer(file: str) -> Any:
    """A tokenizer.json is data, so no model's code runs."""
    return PreTrainedTokenizerFast(tokenizer_file=file)


class RecordedClient:
    def __init__(self, tokenizer: Any, submits: Sequence[ev.Submit], parent_id: str | None, interval: int) -> None:
        """It has a submit for each of its choices. Logprobs are left out, since a trace has only their shapes."""
        switch = next(it for it in inspect.signature(OutputProcessor).parameters if it.endswith("_stats"))
        self._processor = OutputProcessor(tokenizer, **{switch: False}, stream_interval=interval)
        self.notes: dict[str | None, ev.Fields] = {}
        """What the tap notes of each choice's end, by its id."""
        ClientsTap(self._processor, lambda it: self.notes.update({it.request_id: it.fields}))
        self._requests, self._parent_id = list(map(engine_core_request, submits)), parent_id
        for request in self._requests:
            request.sampling_params.logprobs = request.sampling_params.prompt_logprobs = None

    def start(self) -> list[News]:
        try:
            parent = None if self._parent_id is None else self._parent()
            for index, request in enumerate(self._requests):
                if parent is not None:
                    parent.get_child_info(index)
                self._processor.add_request(request, None, parent, index, None)
        except Exception as error:
            return [told(error)]
        return []

    def _parent(self) -> Any:
        request = copy.copy(self._requests[0])
        request.request_id, request.sampling_params = self._parent_id, copy.copy(request.sampling_params)
        request.sampling_params.n = len(self._requests)
        return ParentRequest(request)

    def take(self, output: Taken) -> list[News]:
        reason = output.finish_reason and FinishReason[output.finish_reason.upper()]
        own = EngineCoreOutput(
            output.request_id, [*output.token_ids], finish_reason=reason, stop_reason=output.stop_reason
        )
        try:
            made = self._processor.process_outputs([own])
        except Exception as error:
            return [told(error)]
        return [*(as_read(0, it) for it in made.request_outputs), Aborted(made.reqs_to_abort)]

    def leave(self) -> list[News]:
        try:
            return [Aborted(self._processor.abort_requests([self._parent_id or self._requests[0].request_id], True))]
        except Exception as error:
            return [told(error)]
