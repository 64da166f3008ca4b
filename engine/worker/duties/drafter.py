"""The stand-in for the V2 runner's speculator, which keeps state for each request and has CUDA graphs of its own."""

import functools
import pkgutil
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Protocol

import torch
from vllm.v1.worker.gpu import model_runner

from vllm_trace.engine.interface import Duty, ModelInput
from vllm_trace.engine.worker.duties import Report
from vllm_trace.engine.worker.passive import Passive


class Drafting(Protocol):
    """What the speculator needs of `worker/v2.py`."""

    def draft(self, inputs: dict[str, Any]) -> Any: ...


class Speculator(Passive):
    draft_logits, num_query_per_req, num_extra_query_per_req = None, 1, 0

    def __init__(self, worker: Drafting, report: Report, *, sees_images: bool) -> None:
        super().__init__(*_classes(), supports_mm_inputs=sees_images)
        self._worker, self._report, self.model = worker, report, torch.nn.Module()
        self._requests: dict[int, str | None] = {}
        """By the index of their state. None where the release tells it only that index."""
        self._finished: set[str] = set()
        self._due = [name for name in ("init_cudagraph_manager", "capture") if _has(name)]
        """The calls that make its graphs, and have not come yet."""
        vars(self).update({name: functools.partial(self._set_up, name) for name in self._due})

    def _set_up(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._due = [it for it in self._due if it != name]

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        self._requests[req_index] = new_req_data and new_req_data.req_id

    def on_requests_finished(self, req_ids: Any) -> None:
        self._finished.update(req_ids)

    def propose(self, *args: Any, **kwargs: Any) -> Any:
        return self._worker.draft(kwargs)

    def check_its_graphs(self) -> None:
        """Once the model's are captured."""
        for name in self._due:
            self._report(Duty.DRAFTER, name, f"the model's CUDA graphs are captured, and its {name} was not called")

    def check_its_requests(self, scheduler_output: Any, indices: dict[str, int]) -> None:
        """Once the runner has taken in this batch. `indices` are those of the runner's own states."""
        for request_id in (it.req_id for it in scheduler_output.scheduled_new_reqs if _has("add_request")):
            if request_id in indices and self._requests.get(indices[request_id], "") not in (request_id, None):
                self._report(Duty.DRAFTER, "add_request", f"it is not told of the new request {request_id!r}")
        untold, self._finished = scheduler_output.finished_req_ids - self._finished, set()
        if untold and _has("on_requests_finished"):
            self._report(Duty.DRAFTER, "on_requests_finished", f"it is not told that {min(untold)!r} has finished")


def draft_count_faults(output: Any, given: ModelInput) -> Iterator[tuple[str, str]]:
    """For a batch with drafts. Each is a field of its ModelRunnerOutput, and what is wrong with it."""
    if not hasattr(output, "num_verified_tokens_per_req"):
        return
    places = given.sampled_from or ()
    rows = [[it for it in places if start <= it < end] for start, end in pairwise(given.starts)]
    computed = [sum(given.ids[it] >= 0 for it in row[1:]) for row in rows]
    verified, drafted = output.num_verified_tokens_per_req, output.num_drafted_tokens_per_req
    if verified != computed:
        yield "verified", f"num_verified_tokens_per_req is {verified}, and the model got {computed} drafts"
    elif drafted is None or any(it < least for it, least in zip(drafted, computed, strict=False)):
        yield "drafted", f"num_drafted_tokens_per_req is {drafted}, and the model got {computed} drafts"


def _has(method: str) -> bool:
    return any(hasattr(it, method) for it in _classes())


@functools.cache
def _classes() -> list[type]:
    """Those that the runner names, which are the base classes. Early releases have only EAGLE's."""
    if named := [it for name, it in vars(model_runner).items() if name.endswith("Speculator")]:
        return named
    return [pkgutil.resolve_name("vllm.v1.worker.gpu.spec_decode.eagle.speculator:EagleSpeculator")]
