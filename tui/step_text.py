"""One step as lines: what came in, the batch that was made, and the output that was applied."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.requests import max_tokens_of
from vllm_trace.tui.text import Part, brief, count, joined, pairs, shortened, text

_ROUTINE_ANSWERS = ("connector.build_connector_meta", ev.CONNECTOR_OUTPUT, ev.WALK_ORDER, ev.GRAMMAR_TERMINATED)


@dataclass(frozen=True)
class StepText:
    step: int
    selected: str | None = None
    most_rows: int | None = None
    """The most requests to list for an event. The selected one comes first."""
    id_width: int | None = None
    reused_ids: Callable[[int, int], Collection[str]] = lambda since, step: ()
    """The ids that a new request took over between two steps."""

    def lines(self, events: Sequence[ev.Event]) -> list[Text]:
        landed = {it.batch for it in events if isinstance(it, ev.ModelOutput)}
        return [line for event in events for line in self._lines(event, self.step in landed)]

    def _lines(self, event: ev.Event, lands_here: bool) -> Iterator[Text]:
        match event:
            case ev.Submit() | ev.Abort() | ev.Call():
                if action := self._action(event):
                    during = "" if ev.is_entry(event) else ", while the model runs"
                    yield joined(("frontend  ", "bold cyan"), action, (during, "bold"))
            case ev.Answer() if self._is_worth_a_line(event):
                source, _, name = event.name.partition(".")
                about = f" {self._id(event.request_id)}" if event.request_id else ""
                yield joined((f"{source:<9} ", "cyan"), f"{name}{about}  {pairs(event.fields)}")
            case ev.Schedule():
                fate = "" if lands_here else ", still in flight after this step"
                empty = "" if event.req_ids else ": empty"
                yield joined((f"SchedulerOutput {self.step}", "bold"), (fate, "yellow"), empty)
                yield from self._rows(event.req_ids, lambda row: _scheduled(event, row), event.new_req_ids)
                yield from self._lists(event, "finished_req_ids", "preempted_req_ids")
            case ev.ModelOutput():
                yield from self._model_output(event)
            case ev.Output() if event.req_ids:
                yield text("To the frontend", "bold")
                reasons = [f", finished: {it}" if it else "" for it in event.finish_reasons]
                ending = [it for it, reason in zip(event.req_ids, reasons, strict=False) if reason]
                yield from self._rows(event.req_ids, lambda row: brief(event.token_ids[row]) + reasons[row], ending)
            case ev.Drafts() | ev.Rewrite() if event.req_ids:
                yield text(f"Drafts filled into batch {event.batch}" if type(event) is ev.Rewrite else "Drafts", "bold")
                yield from self._rows(event.req_ids, lambda row: brief(event.draft_token_ids[row]), ())
            case ev.Reply(name, str(message)):
                yield joined(("engine    ", "yellow"), f"{name} raises: {message}")
            case ev.Note() if event.name != ev.DP_TURN:
                yield joined(("note      ", "yellow"), f"{event.name} {self._id(event.request_id or '')}")
            case ev.Crash():
                raised = Raised.of(event)
                earlier = f", which the worker met in batch {raised.step}" if 0 < raised.step < self.step else ""
                yield text(f"vLLM raises {raised.summary}{earlier}", "bold red")
            case ev.Gap():
                yield text(f"The recording has a gap from here: {event.message}", "bold yellow")

    def _action(self, event: ev.Action) -> str:
        if isinstance(event, ev.Abort):
            return f"abort {', '.join(map(self._id, event.req_ids))}"
        if isinstance(event, ev.Call):
            arguments = ", ".join(map(repr, event.fields.get("args", ())))
            return "" if event.name in (calls.POST_STEP, calls.IDLE_CALLBACKS) else f"call {event.name}({arguments})"
        sent = f"{count(len(event.prompt_token_ids or ()), 'prompt token')}, max_tokens {max_tokens_of(event)}"
        return f"{'stream' if event.fields.get('resumable') else 'submit'} {self._id(event.request_id)}: {sent}"

    def _model_output(self, event: ev.ModelOutput) -> Iterator[Text]:
        lag, tokens, reused = self.step - event.batch, event.sampled(), self.reused_ids(event.batch, self.step)
        late = f", applied {count(lag, 'step')} later" if lag else ""
        yield joined((f"ModelRunnerOutput of step {event.batch}", "bold"), (late, "yellow"))

        def row(number: int) -> Part:
            request_id = event.req_ids[number]
            stale = ", made for the earlier request with this id" if request_id in reused else ""
            return joined(brief(tokens.get(request_id, [])), (stale, "bold red"))

        yield from self._rows(event.req_ids, row, reused)
        yield from self._lists(event, "finished_recving", "finished_sending")

    def _is_worth_a_line(self, event: ev.Answer) -> bool:
        if event.fields.keys() & {"raised", "edits", "effects"}:
            return True
        value = event.fields.get("value")
        is_connector = event.name.startswith("connector.")
        is_news = not is_connector or (isinstance(value, list) and value[:1] not in ([0], [False]))
        is_shown = self.most_rows is None or event.request_id == self.selected or is_connector
        return is_news and is_shown and event.name not in _ROUTINE_ANSWERS

    def _rows(self, ids: Sequence[str], told: Callable[[int], Part], notable: Collection[str]) -> Iterator[Text]:
        rows: Sequence[int] = range(len(ids))
        if self.most_rows is not None and len(ids) > self.most_rows + 1:
            rows = sorted(rows, key=lambda row: (ids[row] != self.selected, ids[row] not in notable))[: self.most_rows]
        width = max((len(self._id(ids[row])) for row in rows), default=0)
        for row in rows:
            is_selected = ids[row] == self.selected
            name = f"{'▸' if is_selected else ' '} {self._id(ids[row]):<{width}}  "
            yield joined((name, "bold" if is_selected else ""), told(row))
        if len(rows) < len(ids):
            yield text(f"  and {len(ids) - len(rows)} more", "dim")

    def _lists(self, event: ev.Event, *names: str) -> Iterator[Text]:
        lists = {name: list(map(self._id, getattr(event, name))) for name in names}
        yield from (text(f"  {name}={brief(ids)}") for name, ids in lists.items() if ids)

    def _id(self, request_id: str) -> str:
        return shortened(request_id, self.id_width)


def _scheduled(event: ev.Schedule, row: int) -> str:
    request_id, drafts = event.req_ids[row], event.draft_token_ids[row] if event.draft_token_ids else []
    blocks = [block for table in event.block_ids[row] or () for block in table]
    parts = [
        f"{count(event.num_scheduled_tokens[row], 'token')} from position {event.num_computed_tokens[row]}",
        "new" if request_id in event.new_req_ids else "",
        "resumed" if request_id in event.resumed_req_ids else "",
        f"blocks {brief(blocks)}" if blocks else "",
        f"drafts {brief(drafts)}" if drafts else "",
    ]
    return ", ".join(filter(None, parts))
