"""The stand-in for vLLM's executor. It feeds the replayed worker, if any, and asks the driver for each output."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from vllm.tasks import POOLING_TASKS
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

from vllm_trace.engine.interface import FAILED_LOADS, POOLED, WEIGHT_UPDATE, Allowed, Moment, StandInFailed, anything
from vllm_trace.engine.serde.thaw import thaw
from vllm_trace.engine.serde.walk_order import WalkOrder
from vllm_trace.engine.standins import moved
from vllm_trace.engine.standins.blame import is_ours, wants_a_device
from vllm_trace.engine.standins.link import Link, ReplayedWorker, ours
from vllm_trace.engine.standins.logprobs import blank_logprobs
from vllm_trace.engine.tap import capture
from vllm_trace.traces.events import REWRITTEN, Action, Drafts, ModelOutput


class StandInExecutor(Executor):
    """A subclass for each engine sets the attributes below."""

    link: Link
    batch_queue_size: int | None = None
    worker_answers: dict[str, Any]
    start_worker: Callable[[Any], dict[str, Any]]
    """Gets the first worker's KVCacheConfig, and returns more answers."""

    def _init_executor(self) -> None:
        self._unsampled: list[_Batch] = []
        self.capture = capture.Capture()

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    @property
    def max_concurrent_batches(self) -> int:
        """Up to 0.22 the executor decides this, and vLLM's own decide as here."""
        stages = int(self.parallel_config.pipeline_parallel_size)
        return self.batch_queue_size or max(stages, 2 if self.scheduler_config.async_scheduling else 1)

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return ("generate", *POOLING_TASKS)

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if method == "compile_or_warm_up_model":
            return []
        if method == "initialize_from_config":
            self.worker_answers = self.worker_answers | self.start_worker(kwargs["args"][0][0])
        worker, rank = self.link.worker, self.link.rank
        if rank is not None:
            rank.on_a_call_to_the_workers(method)
        if method == "reset_encoder_cache" and worker is not None and worker.failure is None:
            self._attempt(worker, worker.reset_encoder_cache)
        if method == "execute_dummy_batch":
            # No rank runs one between the two halves of a step.
            if worker is not None and worker.failure is None and not self._unsampled:
                self._attempt(worker, worker.execute_dummy)
        elif method not in self.worker_answers and method != WEIGHT_UPDATE:
            self.link.unanswered = True
            moved.note_an_unanswered_call(method)
        return [self.worker_answers.get(method)] * int(self.parallel_config.world_size)

    def check_health(self) -> None:
        """There is no worker that could be unwell."""

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        self.let_in("launch")
        assert self.link.tap is not None
        batch = _Batch(self, scheduler_output, self.link.tap.batch_of(scheduler_output))
        if not batch.number:
            raise StandInFailed("a batch was launched that did not come from Scheduler.schedule")
        if self.link.rank is not None and scheduler_output.total_num_scheduled_tokens:
            batch.forward_pass = self.link.rank.launch(batch.number)
        if (worker := self.link.worker) is not None:
            self._run(worker, batch, lambda: worker.execute(batch.number, scheduler_output))
        return self._launched(batch, non_block)

    def relaunch(self, scheduler_output: Any, number: int, *, deferred: bool) -> tuple[Any, Any]:
        """The two futures of a batch that was in flight at a checkpoint. The worker never sees it."""
        batch = _Batch(self, scheduler_output, number)
        batch.is_inherited, future = True, self._launched(batch, True)
        if not deferred:
            self._unsampled.clear()
        return batch, future

    def _launched(self, batch: "_Batch", non_block: bool) -> Any:
        scheduler_output = batch.scheduler_output
        samples = scheduler_output.total_num_scheduled_tokens and self.model_config.runner_type != "pooling"
        future: Future[Any] = batch
        if samples and not getattr(self.link.core, "is_mm_encoder_only", False):
            self._unsampled.append(batch)
            future = _Launched(batch)
        return future if non_block else future.result()

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        self.let_in("launch")
        batch = self._unsampled.pop(0)
        vocab_size = self.vllm_config.model_config.get_vocab_size()
        batch.allowed = _allowed(grammar_output, batch.scheduler_output, vocab_size)
        if (worker := self.link.worker) is not None and not batch.is_inherited:
            self._run(worker, batch, lambda: worker.sample(grammar_output, batch.allowed))
        return batch if non_block else batch.result()

    def _run(self, worker: ReplayedWorker, batch: "_Batch", call: Callable[[], Any]) -> None:
        """A worker that has raised is asked nothing more. Its exception waits in the futures."""
        if worker.failure is None:
            self._attempt(worker, call)
        batch.failure = worker.failure
        if worker.failure is not None and ours(self.link.world.worker_fails_now)():
            raise worker.failure

    def _attempt(self, worker: ReplayedWorker, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            if is_ours(error) or wants_a_device(error):
                message = f"the model runner needs more than its stand-ins offer ({type(error).__name__}: {error})"
                raise StandInFailed(message, in_worker=True) from error
            worker.failure = error
            return None

    def collect(self, batch: "_Batch") -> None:
        """Take the worker's output, which may raise only now."""
        if (worker := self.link.worker) is not None and batch.failure is None:
            earlier = worker.failure
            batch.produced = self._attempt(worker, lambda: worker.output(batch.number))
            batch.failure = None if worker.failure is earlier else worker.failure

    def take_draft_token_ids(self) -> Any:
        worker = self.link.worker
        return self._drafts(worker.take_draft_token_ids() if worker and worker.failure is None else None)

    @ours
    def _drafts(self, own: Any) -> Any:
        drafts = self.link.world.drafts(own and Drafts(own.req_ids, own.draft_token_ids))
        return drafts and DraftTokenIds(list(drafts.req_ids), [list(it) for it in drafts.draft_token_ids])

    @ours
    def _arrivals(self, moment: Moment) -> list[Action]:
        return self.link.world.arrivals(moment)

    def let_in(self, moment: Moment) -> None:
        while actions := self._arrivals(moment):
            for action in actions:
                self.link.deliver(action)


class _Launched(Future[Any]):
    """The first half of a batch that has yet to be sampled."""

    def __init__(self, batch: "_Batch") -> None:
        super().__init__()
        self.done, self.poll, self.wait_briefly = batch.done, batch.poll, batch.wait_briefly  # type: ignore[method-assign]
        self._failure = batch.failure

    def result(self, timeout: float | None = None) -> None:
        if self._failure is not None:
            raise self._failure


class _Batch(Future[Any]):
    """A future that is resolved by being waited for."""

    def __init__(self, executor: StandInExecutor, scheduler_output: Any, number: int) -> None:
        super().__init__()
        self._executor, self._link = executor, executor.link
        self.scheduler_output, self.number = scheduler_output, number
        self._sent = self._link.connector and self._link.connector.as_sent(number, scheduler_output)
        self.allowed: Allowed | None = None
        self.is_inherited = False
        self.forward_pass: Any = None
        """The collective in which its workers meet those of the other ranks."""
        self.produced: Any = None
        self.failure: Exception | None = None

    @ours
    def done(self) -> bool:
        return super().done() or self._link.world.batch_is_ready()

    def poll(self) -> bool:
        """From 0.35 the engine handles its input queue for as long as this says no."""
        self._executor.let_in("poll")
        return bool(self._link.core.input_queue.empty())

    def wait_briefly(self, *args: Any) -> None:
        """Never reached: `poll` says no only while there is input to handle."""

    def result(self, timeout: float | None = None) -> Any:
        if not super().done():
            self._executor.let_in("wait")
            if self.forward_pass is not None:
                self._link.rank.wait_for(self.forward_pass)
            self._executor.collect(self)
            if self.failure is not None:
                raise self.failure
            connector = self._link.connector
            self.set_result(connector.step(self._sent, self._output) if connector else self._output())
        return super().result()

    @ours
    def _output(self) -> Any:
        produced = None
        if self.produced is not None:
            values = self._executor.capture.model_output(
                capture.launched(self.number, self.scheduler_output), self.produced
            )
            produced = ModelOutput(*values)._replace(req_ids=self.produced.req_ids)
        event = self._link.world.model_output(self.number, self.allowed or anything, produced)
        for name, value in event.fields.get(REWRITTEN, {}).items():
            if name in vars(self.scheduler_output):
                setattr(self.scheduler_output, name, thaw(value))
        groups = self._link.core.scheduler.kv_cache_config.kv_cache_groups
        return _model_runner_output(event, len(groups))


def _construct(cls: Any, fields: dict[str, Any]) -> Any:
    known = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in fields.items() if name in known})


def _model_runner_output(event: ModelOutput, num_groups: int) -> Any:
    if missing := {"req_ids", "sampled_token_ids", "kv_connector_output"} - set(ModelRunnerOutput.__dataclass_fields__):
        raise TypeError(f"ModelRunnerOutput has no {min(missing)}")
    fields = thaw(event.fields)
    fields.setdefault("req_id_to_index", {req_id: row for row, req_id in enumerate(event.req_ids)})
    fields["req_ids"] = list(event.req_ids)
    fields["sampled_token_ids"] = [list(tokens) for tokens in event.token_ids]
    fields |= blank_logprobs(fields, event.token_ids)
    if POOLED in fields:
        fields["pooler_output"] = [torch.zeros(1) if it in fields[POOLED] else None for it in event.req_ids]
    if "kv_connector_output" in fields or event.finished_recving or event.finished_sending:
        report = fields.get("kv_connector_output", {})
        report["finished_recving"] = WalkOrder(event.finished_recving) or None
        report["finished_sending"] = WalkOrder(event.finished_sending) or None
        if failed := fields.get(FAILED_LOADS):
            # With several KV cache groups, releases that can be told by request refuse to be told by block.
            by_request = num_groups > 1 and "failed_recving" in KVConnectorOutput.__dataclass_fields__
            blocks = {block for blocks in failed.values() for block in blocks}
            report.update({"failed_recving": set(failed)} if by_request else {"invalid_block_ids": blocks})
        fields["kv_connector_output"] = _construct(KVConnectorOutput, report)
    return _construct(ModelRunnerOutput, fields)


@ours
def _allowed(grammar_output: Any, scheduler_output: Any, vocab_size: int) -> Allowed | None:
    if grammar_output is None or grammar_output.grammar_bitmask is None:
        return None
    ids, masks = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask.copy()
    drafts = scheduler_output.scheduled_spec_decode_tokens
    counts = [1 + len(drafts.get(request_id, ())) for request_id in ids]
    # Rows are either packed, or spaced for the largest number of drafts.
    if sum(counts) != len(masks):
        counts = [len(masks) // len(ids)] * len(ids)
    first_row = dict(zip(ids, np.cumsum([0, *counts]).tolist(), strict=False))

    def allowed(request_id: str, index: int) -> Sequence[int] | None:
        if request_id not in first_row:
            return None
        bits = np.unpackbits(masks[first_row[request_id] + index].view(np.uint8), bitorder="little")[:vocab_size]
        return None if bits.all() else list(np.flatnonzero(bits).tolist())

    return allowed
