"""Note each request that ends without a cause, or never. A patch can stop a crash by cutting its victim short."""

from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery, LifeKey, max_tokens_of, sampling_fields, stop_tokens_of


class Endings(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._in_call = False
        self._improper: dict[LifeKey, str] = {}

    def improper(self) -> dict[LifeKey, str]:
        unanswered = [life for life in self.state.lives.open.values() if not life.idle]
        return {**self._improper, **{life.key: "never came to an end" for life in unanswered}}

    def on_event(self, event: ev.Event) -> None:
        if ev.is_entry(event):
            self._in_call = isinstance(event, ev.Call) and event.name != calls.POST_STEP
        elif isinstance(event, ev.Answer) and event.request_id is not None and "raised" in event.fields:
            self.state.may_end_early.add(event.request_id)

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        for delivery in deliveries:
            if delivery.finish_reason is not None and not self._has_cause(delivery, batch):
                total = delivery.offset + len(delivery.token_ids)
                self._improper[delivery.life.key] = f"ended with {delivery.finish_reason!r} after {total} tokens"

    def _has_cause(self, delivery: Delivery, batch: Batch | None) -> bool:
        life, submit, tokens = delivery.life, delivery.submit, delivery.token_ids
        match delivery.finish_reason:
            case "stop":
                return max_tokens_of(submit) is None or (bool(tokens) and tokens[-1] in stop_tokens_of(submit))
            case "length":
                row = batch.rows.get(life.request_id) if batch else None
                at_limit = row is not None and row.position + len(tokens) >= self.state.limits.max_model_len
                refused_update = life.resumable and not tokens
                return delivery.offset + len(tokens) == max_tokens_of(submit) or at_limit or refused_update
            case "repetition":
                return "repetition_detection" in sampling_fields(submit)
        return self._in_call or self.state.probe.paused or life.request_id in self.state.may_end_early
