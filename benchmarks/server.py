"""The run that the benchmarks measure: vLLM's own engine under steady load. This runs inside an engine."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.outputs import ModelRunnerOutput

from vllm_trace.engine.config.scenario import scenario_core, submit_for
from vllm_trace.engine.serde.thaw import engine_core_request
from vllm_trace.engine.standins.link import Link
from vllm_trace.traces.scenario.schema import Model, Scenario, Send
from vllm_trace.traces.scenario.workload import TOKENS_A_HASH, read_workload

TOKENS = range(3, 128_000)


def requests(workload: str, answers: range) -> Iterator[Send]:
    """Without a workload: a shared system prompt, 50 to 250 tokens of their own, and answers of these lengths."""
    dice = random.Random(0)
    system = dice.choices(TOKENS, k=64)
    shapes = (
        ((it.prompt(TOKENS, it.input_length), it.output_length) for it in read_workload(Path(workload), None))
        if workload
        else ((system + dice.choices(TOKENS, k=dice.randint(50, 250)), dice.choice(answers)) for _ in itertools.count())
    )
    for prompt, length in shapes:
        yield Send("", "submit", f"chatcmpl-{dice.getrandbits(96):024x}", tuple(prompt), max(length, 1))


class Ready(Future[Any]):
    """Like a batch on a GPU, it is not done until it is waited for."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def done(self) -> bool:
        return False

    def poll(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Any:
        return self._value


class Server:
    """A real EngineCoreProc whose model costs nothing, and whose clients keep `running` requests open."""

    def __init__(
        self, running: int, workload: str, answers: range = range(100, 501), *, connector: bool = False
    ) -> None:
        engine = {"async_scheduling": True, "max_num_seqs": running, "max_num_batched_tokens": 8192}
        engine |= {
            "max_model_len": 131072 if workload else 1024,
            "num_gpu_blocks_override": 60000 if workload else max(16000, 40 * running),
        }
        engine |= {"kv_transfer_config": {}, "max_num_seqs": running + 1} if connector else {}
        self.core, self.header, _ = scenario_core(Scenario("", (), engine=engine, model=Model(TOKENS.stop)), Link())
        self.core.model_executor.execute_model = self._execute
        self.core.model_executor.sample_tokens = lambda *args, **kwargs: self._batch
        self._running, self._requests, self._dice = running, requests(workload, answers), random.Random(1)
        self.tokens = self.steps = self.distinct_prompt_tokens = 0
        self.is_done = False
        self.reports: list[Any] = []
        """For the connector to make."""
        self.step_seconds: list[float] = []
        self._prefixes: set[int] = set()
        self._chunk = TOKENS_A_HASH if workload else 64
        self.seconds = self.input_seconds = self.scheduler_seconds = 0.0
        """CPU time on the engine's thread, on its input thread, and in its scheduler after `time_the_scheduler`."""

    def time_the_scheduler(self) -> None:
        def timed(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                began = time.process_time()
                result = method(*args, **kwargs)
                self.scheduler_seconds += time.process_time() - began
                return result

            return call

        for name in ("add_request", "schedule", "update_from_output"):
            setattr(self.core.scheduler, name, timed(getattr(self.core.scheduler, name)))

    def _execute(self, batch: Any, non_block: bool) -> Ready:
        began, held, ids = time.process_time(), self.core.scheduler.requests, list(batch.num_scheduled_tokens)
        drawn = zip(ids, self._dice.choices(TOKENS, k=len(ids)), strict=True)
        fields: dict[str, Any] = {"sampled_token_ids": [[] if held[it].is_prefill_chunk else [n] for it, n in drawn]}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {it: row for row, it in enumerate(ids)}
        fields["kv_connector_output"] = self.reports.pop() if self.reports else None
        self._batch = Ready(ModelRunnerOutput(req_ids=ids, **fields))
        self.steps += 1
        self.tokens += sum(map(len, fields["sampled_token_ids"]))
        self.seconds -= time.process_time() - began
        return Ready(None) if ids else self._batch

    def add(self, send: Send) -> None:
        """Only a first chunk, or a workload's chunks, can repeat an earlier prompt's."""
        prefix, chunk = 0, self._chunk
        self.distinct_prompt_tokens += len(send.prompt)
        for start in range(0, len(send.prompt) if chunk == TOKENS_A_HASH else 1, chunk):
            prefix = hash((prefix, own := send.prompt[start : start + chunk]))
            self.distinct_prompt_tokens -= len(own) * (prefix in self._prefixes)
            if chunk == TOKENS_A_HASH or not self._prefixes:
                self._prefixes.add(prefix)
        message, began = engine_core_request(submit_for(send, self.steps)), time.process_time()
        request = self.core.preprocess_add_request(message)
        self.input_seconds += time.process_time() - began
        self._timed(self.core._handle_client_request, EngineCoreRequestType.ADD, request)

    def _timed(self, method: Callable[..., Any], *args: Any) -> None:
        began = time.process_time()
        method(*args)
        self.seconds += time.process_time() - began

    def serve(self, steps: int, *, admits: bool = True) -> None:
        core = self.core
        while self.steps < steps and not self.is_done:
            before = self.seconds
            for send in itertools.islice(self._requests, max(self._running - len(core.scheduler.requests), 0) * admits):
                self.add(send)
            self.is_done = not core.scheduler.requests
            self._timed(core._process_engine_step)
            self.step_seconds.append(self.seconds - before)
            core.output_queue.queue.clear()
