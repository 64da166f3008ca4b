"""All of an engine's replayed workers: one model runner for each pipeline stage, each with a device of its own."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_trace.engine.interface import Allowed, Duty, Inherited, Lapse, LateCopies, ModelInput, StateMark
from vllm_trace.engine.worker import device, ranks
from vllm_trace.engine.worker.order.clocks import Host, Point, Timeline, current_stream
from vllm_trace.engine.worker.order.log import RaceLog
from vllm_trace.engine.worker.runner import Process, Setting, Worker

_MOST_IN_FLIGHT = 64


class Pipeline:
    def __init__(self, kind: Callable[[Setting, Process], Worker], setting: Setting, late: LateCopies) -> None:
        device.install()
        self.facts, self.parts, config = setting.facts, setting.parts, setting.core.vllm_config
        self.on_input: Callable[[int, ModelInput], None] = lambda batch, given: None
        self.failure: Exception | None = None
        self.log = RaceLog(late, judges_frees=bool(self.facts.get("reuses_memory")))
        self._batch = 0
        self.lapses: list[Lapse] = []
        self._is_made_up = setting.is_made_up
        self._has_an_output_thread = bool(config.scheduler_config.async_scheduling)
        self._outputs: dict[int, Callable[[], tuple[Any, Host]]] = {}
        self._passes: deque[tuple[int, Point]] = deque(maxlen=_MOST_IN_FLIGHT)
        """The last stage's latest forward passes, by batch."""
        groups = ranks.pipeline_groups(config.parallel_config.pipeline_parallel_size)
        self.stages = [kind(setting, Process(it, Host(self.log), self._report)) for it in groups]
        self.last = self.stages[-1]
        for stage, group in zip(self.stages, groups, strict=True):
            is_last = stage is self.last
            group.device_group.on_broadcast = self._note_a_send if is_last else partial(self._check_a_receive, stage)
        self.log.begin(0)

    def _note_a_send(self) -> None:
        if self.last.given is not None:
            self.last.given.is_broadcast_by_choice = self.last.spares_broadcasts

    def _check_a_receive(self, stage: Worker) -> None:
        """NCCL's kernel holds a part of the device until the last stage sends, which slows a forward pass."""
        stream, own = current_stream(), stage.model.last_pass
        if not (own.stream is stream or stream.is_after(own) or stage.process.host.is_after(own)):
            rank = self.stages.index(stage)
            self._report(Duty.RECEIVES, "", f"in stage {rank}, a side stream receives with no wait for the main stream")

    def _report(self, duty: Duty, form: str, message: str) -> None:
        if self._is_made_up and not any((it.duty, it.form) == (duty, form) for it in self.lapses):
            self.lapses.append(Lapse(duty, form, message, self._batch))

    def inherit(self, requests: dict[str, Inherited]) -> None:
        for stage in self.stages:
            stage.inherited = dict(requests)

    def execute(self, batch: int, scheduler_output: Any) -> None:
        self._batch, output, sent = batch, None, None
        self.log.begin(batch)
        for stage in self.stages:
            stage.proposed = self.last.proposed
            output, sent = stage.execute(batch, scheduler_output, sent)
        if (given := self.last.given) is not None:
            given.earlier_stages = [it.given for it in self.stages[:-1] if it.given is not None]
            if given.earlier_stages:
                given.started_after = self._latest_pass_before(self.stages[0].process.host.stream)
            self._passes.append((batch, self.last.model.last_pass))
            self.on_input(batch, given)
        self._hand_over(output)

    def sample(self, grammar_output: Any, allowed: Allowed | None) -> None:
        """The last stage goes first, so that its broadcast is there when the others ask for it."""
        output = self.last.sample(grammar_output, allowed)
        for stage in self.stages[:-1]:
            if (own := stage.sample(grammar_output, allowed)) is not None:
                stage.note_output(self._batch, own, None)
        self._hand_over(output)

    def _hand_over(self, output: Any) -> None:
        """Under async scheduling another thread waits for an output, and the worker's own thread goes on."""
        batch, given, process = self._batch, self.last.given, self.last.process
        host = Host(self.log, process.host) if self._has_an_output_thread else process.host

        def get() -> tuple[Any, Host]:
            result = output
            if isinstance(output, AsyncModelRunnerOutput):
                with process.running(host):
                    result = output.get_output()
            if result is not None:
                self.last.note_output(batch, result, given)
            if given is not None and result is not None:
                given.output_after = self._latest_pass_before(host)
                self.last.sampler.note_output(given.sampler, result)
            return result, Host(self.log, host)

        if self._has_an_output_thread and self.facts.get("late_outputs"):
            self._outputs[batch] = get
        else:
            done = get()
            self._outputs[batch] = lambda: done

    def output(self, batch: int) -> Any:
        """The engine has waited for this batch. So all that it asks of any stage from now on comes after that."""
        if batch not in self._outputs:
            return None
        output, host = self._outputs.pop(batch)()
        for stage in self.stages:
            stage.process.host.follow(host.known)
        return output

    def _latest_pass_before(self, timeline: Timeline) -> int:
        return next((batch for batch, point in reversed(self._passes) if timeline.is_after(point)), 0)

    def execute_dummy(self) -> None:
        for stage in self.stages:
            stage.execute_dummy()

    def take_draft_token_ids(self) -> Any:
        return self.last.call("take_draft_token_ids") if self._batch or not self.last.inherited else None

    def reset_encoder_cache(self) -> None:
        for stage in self.stages:
            stage.call("reset_encoder_cache")

    def load(self, block: int, mark: StateMark) -> None:
        for stage in self.stages:
            stage.model.fill([block], mark)

    @property
    def held(self) -> Collection[str]:
        """The ids that any stage keeps state for."""
        return {it: None for stage in self.stages for it in stage.held} if self.stages[1:] else self.last.held

    def details(self, request_id: str, tokens: slice) -> dict[str, Any]:
        """The last stage's view of a request, and those of the others under their numbers."""
        views = enumerate(stage.view_of(request_id, tokens) for stage in self.stages[:-1])
        earlier = {f"stage{rank}.{name}": it for rank, view in views for name, it in view.items()}
        return self.last.view_of(request_id, tokens) | earlier
