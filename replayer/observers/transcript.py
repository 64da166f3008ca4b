"""Write down a run as a scenario: each action at its turn, with what the model and the outside world answered."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_trace.replayer.features import FEATURES, STOCK_SAMPLING
from vllm_trace.replayer.state.batches import Batch, Row
from vllm_trace.replayer.state.run_state import Observer, RequestProgress, RunState
from vllm_trace.replayer.state.transfers import Direction, Transfer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Life, LifeKey, sampling_fields, stop_tokens_of
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_sends

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"),
    *("min_tokens", "logprobs", "prompt_logprobs"),
)
"""Sampling parameters that change what the scheduler or the model runner does, apart from stop tokens and grammars."""

_UNCACHED = "skip_reading_prefix_cache"


class ScriptBuilder:
    """A script that grows as an engine runs."""

    def __init__(self) -> None:
        self._lines: list[s.Line] = []
        self._turn = -1

    def add(self, line: s.Line, *, in_step: bool = False) -> None:
        if in_step and isinstance(line, s.Arriving) and self._turn >= 0 and isinstance(it := self._lines[-1], s.Step):
            self._lines[-1] = replace(it, during=(*it.during, line))
            return
        if isinstance(line, s.Step | s.Drain):
            self._turn = len(self._lines)
        self._lines.append(line)

    def add_to_this_turn(self, report: s.KvDone) -> None:
        self._lines.insert(self._turn, report)
        self._turn += 1

    def make_this_turn_ready(self) -> None:
        if isinstance(it := self._lines[self._turn], s.Step):
            self._lines[self._turn] = replace(it, ready=True)

    def script(self) -> tuple[s.Line, ...]:
        """With like turns merged, and without a last drain, which every scenario gets."""
        lines: list[s.Line] = []
        for line in self._lines:
            last = lines[-1] if lines else None
            if isinstance(line, s.Step) and isinstance(last, s.Step) and not line.during and line.ready == last.ready:
                lines[-1] = s.Step(last.times + line.times, last.during, last.ready)
            else:
                lines.append(line)
        while lines and isinstance(lines[-1], s.Drain):
            lines.pop()
        return tuple(lines)


class Transcript:
    """It is no dataclass, so that the cache of runs knows to leave it alone."""

    def __init__(self, scenario: s.Scenario, by_recency: Iterable[str], omitted: Iterable[str]) -> None:
        self.scenario = scenario
        self.by_recency = tuple(by_recency)
        """The ids, beginning with those that the engine dealt with last."""
        self.omitted = "".join(f" A scenario can't hold {it}." for it in omitted)


@dataclass
class _Learned:
    """What becomes known about a request after its submit."""

    says: dict[int, int] = field(default_factory=dict)
    drafts: dict[int, s.Draft] = field(default_factory=dict)
    answers: list[ev.Answer] = field(default_factory=list)


class Transcriber(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._turns = ScriptBuilder()
        self._event: ev.Event = ev.End()
        self._submits: dict[int, _Learned] = {}
        """By the identity of their `Send`."""
        self._learned: dict[LifeKey, _Learned] = {}
        self._last_seen: dict[str, int] = {}
        self._omitted: dict[str, None] = {}

    def transcript(self, engine: ev.Fields, model: s.Model) -> Transcript:
        scenario = s.Scenario("the transcript", self._turns.script(), engine=engine, model=model)
        by_recency = sorted(self._last_seen, key=self._last_seen.__getitem__)[::-1]
        return Transcript(with_sends(scenario, self._completed), by_recency, self._omitted)

    def on_event(self, event: ev.Event) -> None:
        self._event = event
        match event:
            case ev.Turn():
                self._turns.add(s.Step())
            case ev.Call() if event.name in calls.SCHEDULING_CALLS:
                given = [*event.fields.get("args", ()), *event.fields.get("kwargs", {}).values()]
                self._turns.add(s.Utility(event.name, tuple(given[: [*given, None].index(None)])))
            case ev.Call() if event.name == calls.SHUTDOWN_REQUESTED:
                self._omitted["a shutdown"] = None

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        event, lives = self._event, self.state.lives
        if isinstance(event, ev.Submit):
            send = self._send(event, "submit" if what == "duplicate" else what)
            if what == "submit":
                self._submits[id(send)] = self._learned[lives.latest[request_id].key] = _Learned()
            self._turns.add(send, in_step=event.in_step)
            self._last_seen[request_id] = step
            if event.fields.get("abort_immediately"):
                self._turns.add(s.Cancel(request_id), in_step=event.in_step)
        elif isinstance(event, ev.Abort):
            is_held = event.via == ev.ABORTS and request_id in self.state.probe.held  # and it is no second copy
            if is_held or request_id in lives.open:
                self._turns.add(s.Cancel(request_id), in_step=event.in_step)
                self._last_seen[request_id] = step

    def _send(self, event: ev.Submit, do: str) -> s.Send:
        fields, params = event.fields, sampling_fields(event)
        if do == "close":
            return s.Send("", do, event.request_id)
        sampling = {name: params[name] for name in _SAMPLING if type(params.get(name)) in (int, float)}
        sampling |= {_UNCACHED: True} if params.get(_UNCACHED) else {}
        sampling |= {name: stock.values[0] for name, stock in STOCK_SAMPLING.items() if params.get(name)}
        if fields.get("prompt_embeds"):
            self._omitted["prompt embeddings"] = None
        prompt, most = tuple(event.prompt_token_ids or (0,)), fields.get("max_tokens") or 1
        send = s.Send("", do, event.request_id, prompt, most, sampling=sampling or None)
        return send if do == "update" else replace(send, **self._particulars(fields))

    def _particulars(self, fields: ev.Fields) -> dict[str, Any]:
        features = [it["fields"] for it in fields.get("mm_features") or ()]
        places = [(it["identifier"], it["mm_position"]["fields"]) for it in features]
        return {
            "resumable": bool(fields.get("resumable")),
            "priority": fields.get("priority", 0),
            "pooling": bool(fields.get("pooling_params")),
            "salt": fields.get("cache_salt") and str(fields["cache_salt"]),
            "lora": fields["lora_request"]["fields"]["lora_name"] if fields.get("lora_request") else None,
            "images": tuple(s.Image(str(name), it["offset"], it["length"]) for name, it in places),
        }

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        if event.fields.get("effects") or event.fields.get("edits"):
            self._omitted["a connector that acts on blocks or requests by itself"] = None
        if life is not None:
            self._learned[life.key].answers.append(event)

    def on_schedule(self, batch: Batch) -> None:
        self._last_seen.update(dict.fromkeys(batch.rows, batch.step))

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        if batch.was_early:
            self._turns.make_this_turn_ready()
        for row in batch.rows.values():
            if row.sampled:
                self._sampled(row, row.track.life)

    def _sampled(self, row: Row, life: Life) -> None:
        learned, stops, index = self._learned[life.key], stop_tokens_of(life.submit), row.position - row.context.base
        for number, token in enumerate(row.sampled, index):
            # A scenario's texts end with its own token, which the recorded model may have used for another word.
            learned.says[number] = s.EOS_TOKEN_ID if token in stops else token + (token == s.EOS_TOKEN_ID)
        most, accepted = self.state.limits.num_speculative_tokens, len(row.sampled) - 1
        if accepted < most and not row.fresh and row.count == len(row.drafts) + 1:
            is_whole = len(row.drafts) == most or min(row.drafts, default=0) < 0
            proposed = len(row.drafts)
            fate = s.Draft(index, None if is_whole else proposed, accepted if accepted < proposed else None)
            if fate != s.Draft(index):
                learned.drafts[index] = fate

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        if isinstance(self._event, ev.ModelOutput) and request_id in self._last_seen:
            key = "saved" if direction == "save" else "failed" if transfer and transfer.invalid else "loaded"
            self._turns.add_to_this_turn(s.KvDone(**{key: (request_id,)}))
            self._last_seen[request_id] = self.state.step

    def _completed(self, send: s.Send) -> s.Send:
        if (learned := self._submits.get(id(send))) is None:
            return send
        says = tuple(learned.says.get(it, s.EOS_TOKEN_ID + 1) for it in range(max(learned.says, default=-1) + 1))
        send = replace(send, says=says, drafts=tuple(it for it in learned.drafts.values() if it.at >= 0))
        for feature in FEATURES:
            send = feature.transcribe(send, learned.answers)
        return send
