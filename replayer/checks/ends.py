"""Check that each request ends where its stop tokens and its limits say, with that reason, and nowhere else."""

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery, LifeKey, max_tokens_of, sampling_fields, stop_tokens_of

ENDS = Rule("ends", "A request ends exactly where its stop tokens, max_tokens and max_model_len say, with that reason")
CUT_SHORT = Rule("ends", "The engine aborts or fails a request only if something has gone wrong with it")


class Ends(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._in_call = False
        self._unexplained: dict[LifeKey, str] = {}

    def improper(self) -> dict[LifeKey, str]:
        """Ends that break no rule, but with which a patch could stop a crash by cutting its victim short."""
        unanswered = [life for life in self.state.lives.open.values() if not life.idle]
        return {**self._unexplained, **{life.key: "never came to an end" for life in unanswered}}

    def on_event(self, event: ev.Event) -> None:
        if ev.is_entry(event):
            self._in_call = isinstance(event, ev.Call) and event.name != calls.POST_STEP
        elif isinstance(event, ev.Answer) and event.request_id is not None and "raised" in event.fields:
            self.state.may_end_early.add(event.request_id)

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        for delivery in deliveries:
            life, reason = delivery.life, delivery.finish_reason
            row = batch.rows.get(life.request_id) if batch else None
            if delivery.late or max_tokens_of(delivery.submit) is None or not self.state.limits.autoregressive:
                continue
            if reason in ("abort", "error") or not delivery.token_ids:
                self._judge_without_a_token(delivery)
            elif row is not None and row.track.life is life and row.turn == delivery.turn:
                self._judge(delivery, row)

    def _judge_without_a_token(self, delivery: Delivery) -> None:
        life, reason, state = delivery.life, delivery.finish_reason, self.state
        is_refused_update = life.resumable and reason == "length"
        has_cause = self._in_call or state.probe.paused or life.request_id in state.may_end_early
        if is_refused_update and state.probe.is_predictable:
            self._judge_a_refusal(delivery)
        if reason is None or is_refused_update or (has_cause and reason in ("abort", "error")):
            return
        how = f"ended with {reason!r} after {delivery.offset + len(delivery.token_ids)} tokens"
        # vLLM may turn down a streaming update or an image for reasons that no event shows. On a real server the
        # outside world has more ways to fail a request than we can list, such as a wrong checksum of loaded KV.
        if life.resumable or delivery.submit.fields.get("mm_features") or not state.probe.is_made_up:
            self._unexplained[life.key] = how
        else:
            state.report(CUT_SHORT, life.request_id, f"it {how}")

    def _judge_a_refusal(self, delivery: Delivery) -> None:
        """An update replaces the session's last token, and needs room for one more."""
        request_id, update = delivery.life.request_id, delivery.submit.prompt_token_ids or ()
        request = self.state.probe.state(request_id)
        if request and not delivery.offset and request.num_tokens + len(update) <= self.state.limits.max_model_len:
            message = f"an update of {len(update)} tokens is refused, though the session has only {request.num_tokens}"
            self.state.report(ENDS.broken_as("an update is refused"), request_id, message)

    def _judge(self, delivery: Delivery, row: Row) -> None:
        tokens, reason, request_id = delivery.token_ids, delivery.finish_reason, delivery.life.request_id
        for count in range(1, len(tokens)):
            if None not in (due := self._reasons(delivery, row, count)) and "stop" in due:
                message = f"it got {tokens}, which go on after the stop token {tokens[count - 1]}"
                self.state.report(ENDS.broken_as("it goes on after a stop token"), request_id, message)
                return
        if reason in (due := self._reasons(delivery, row, len(tokens))):
            return
        where = f"token {tokens[-1]}, its number {delivery.offset + len(tokens)}"
        if reason is None:
            form = "it goes on after a stop token" if "stop" in due else "it goes on at a limit"
            self.state.report(ENDS.broken_as(form), request_id, f"it should end with {due[0]!r} at {where}")
        elif None in due:
            self.state.report(ENDS.broken_as("it ends early"), request_id, f"it ends with {reason!r} at {where}")
        else:
            message = f"it ends with {reason!r}, not {due[0]!r}, at {where}"
            self.state.report(ENDS.broken_as("another reason"), request_id, message)

    def _reasons(self, delivery: Delivery, row: Row, count: int) -> list[str | None]:
        """The finish reasons that are right after so many of these tokens. None stands for going on."""
        params, total = sampling_fields(delivery.submit), delivery.offset + count
        is_stop = delivery.token_ids[count - 1] in stop_tokens_of(delivery.submit)
        is_early = total < params.get("min_tokens", 0)
        if is_stop and not is_early:
            return ["stop"]
        # The sampler masks stop tokens until min_tokens. If one comes all the same, some releases end there.
        also: list[str | None] = ["stop"] if is_stop else []
        is_full = row.position + count >= self.state.limits.max_model_len
        if is_full or total >= (max_tokens_of(delivery.submit) or 0):
            return ["length", *also]
        if is_early or "repetition_detection" not in params:
            return [None, *also]
        if delivery.life.resumable or row.context.inherited_tables is not None:
            return [None, *also, "repetition"]
        output = delivery.life.output[:total]
        return ["repetition" if _repeats(output, params["repetition_detection"].get("fields", {})) else None, *also]


def _repeats(output: list[int], pattern: ev.Fields) -> bool:
    count, longest = pattern.get("min_count", 0), min(pattern.get("max_pattern_size", 0), len(output))
    sizes = (it for it in range(pattern.get("min_pattern_size") or 1, longest + 1) if it * count <= len(output))
    return count > 1 and any(output[-it * count :] == output[-it:] * count for it in sizes)
