"""Play a scenario's requests as clients of vLLM's frontend, and keep the queues between it and the core."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vllm_trace.engine.frontend import records as r
from vllm_trace.replayer.features.frontend.books import Books
from vllm_trace.replayer.features.frontend.streams import Choice, Stream
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.text_tokens import tokens_of

if TYPE_CHECKING:
    from vllm_trace.engine.frontend.server import Frontend


_GAUGED_STEPS = 12
"""Reading the gauges takes as long as several steps."""


class Arrival(NamedTuple):
    """A request on its way to the core."""

    submit: ev.Submit
    send: s.Send
    """What the model and the connector are to do with it."""


class Clients:
    def __init__(self, state: RunState, frontend: "Frontend") -> None:
        self._state, self._frontend = state, frontend
        self._streams: list[Stream] = []
        """By the client's number."""
        self._open: dict[int, Stream] = {}
        self._latest: dict[str, int] = {}
        """By the scenario's id."""
        self._choices: dict[str, tuple[Stream, Choice]] = {}
        """By the id in the core."""
        self._books = Books(state, self._streams)
        self._to_the_core: list[Arrival | r.Aborted | r.Called] = []
        self.held: Collection[str] = ()
        self.turned_away: set[str] = set()
        """The ids that the core's input thread has refused."""
        self._has_died = False

    def is_open(self, request_id: str) -> bool:
        return self._latest.get(request_id) in self._open

    def id_in_the_core(self, request_id: str) -> str:
        """That of its first choice. A request that the frontend has not been given keeps its own."""
        if request_id not in self._latest:
            return request_id
        return self._streams[self._latest[request_id]].choices[0].request_id or request_id

    def id_in_the_scenario(self, request_id: str) -> str:
        return self._choices[request_id][0].send.id if request_id in self._choices else request_id

    def play(self, line: s.Send | s.Cancel | s.Hold | s.Utility) -> None:
        frontend = self._frontend
        match line:
            case s.Hold():
                self.held = line.queues
                frontend.let_clients_read(s.READS not in self.held)
            case s.Utility():
                frontend.call(line)
            case s.Send(do="submit"):
                number = self._latest[line.id] = frontend.connect(line)
                skips = (line.sampling or {}).get("skip_special_tokens", True)
                decode = functools.partial(frontend.decode, skip_special_tokens=skips)
                self._streams.append(Stream(self._state, line, decode))
                self._open[number] = self._streams[-1]
            case s.Send() if self.is_open(line.id):
                self._streams[self._latest[line.id]].takes_input &= line.do != "close"
                frontend.send_more(self._latest[line.id], line)
            case s.Cancel(by_the_server=True):
                self._end(it for it in self._open.values() if it.send.id == line.id)
                frontend.abort(line.id)
            case s.Cancel() if self.is_open(line.id):
                self._end([stream := self._streams[self._latest[line.id]]])
                stream.has_left, stream.is_open = True, False
                frontend.disconnect(self._latest[line.id])
        self._settle()

    def _end(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            stream.takes_input = False
            for choice in stream.choices:
                choice.answer.end("abort")

    def exchange(self) -> list[Arrival | r.Aborted | r.Called]:
        """Let the frontend take the core's outputs. Returns what reaches the core now."""
        if self._frontend.unread and s.OUTPUTS not in self.held:
            self._frontend.deliver_outputs()
            self._settle()
            if not self._has_died and self._state.step <= _GAUGED_STEPS:
                self._books.check_the_gauges()
        if s.REQUESTS in self.held:
            return []
        arriving, self._to_the_core = self._to_the_core, []
        return arriving

    def _settle(self) -> None:
        for news in self._frontend.settle():
            self._hear(news)
        for stream in self._open.values() if not self._has_died else ():
            if s.READS not in self.held:
                stream.judge()
            self._books.check_the_aborts(stream)
        self._open = {number: it for number, it in self._open.items() if it.is_open}

    def _hear(self, news: r.News) -> None:
        match news:
            case r.Sent():
                stream, request_id = self._streams[news.client], news.submit.request_id
                choice = stream.choices[min(news.choice, len(stream.choices) - 1)]
                choice.request_id, self._choices[request_id] = request_id, (stream, choice)
                # A later choice says the same a little later, so that the choices differ and end at different steps.
                says = tokens_of("_" * news.choice) + stream.send.says if stream.send.says else ()
                has_a_grammar = "structured_outputs" in (stream.send.sampling or {})
                send = replace(stream.send, id=request_id, says=stream.send.says if has_a_grammar else says)
                self._to_the_core.append(Arrival(news.submit, send))
            case r.Aborted():
                self._books.aborted.update(news.request_ids)
                self._to_the_core.append(news)
            case r.Called():
                self._to_the_core.append(news)
            case r.TurnedAway():
                self.turned_away.add(news.request_id)
                self._books.on_a_refusal(news)
            case r.Taken() if news.request_id in self._choices:
                stream, choice = self._choices[news.request_id]
                stream.take(choice, news)
            case r.Read():
                self._streams[news.client].read(news)
            case r.Closed():
                self._streams[news.client].close(with_an_error=news.with_an_error)
            case r.Threw():
                self._has_died = True
                self._books.on_an_exception(news)
            case r.SchedulerCounts():
                self._books.prometheus.on_statistics(news)
            case r.Logged():
                self._books.on_statistics(news)

    def finish(self) -> None:
        """After the last drain."""
        if not self._has_died:
            ended = {it for it, (stream, _) in self._choices.items() if not stream.is_open}
            ended |= {it.partition("_")[2] for it in ended if len(self._choices[it][0].choices) > 1}
            ended |= self._latest.keys() - {it.send.id for it in self._open.values()}
            self._books.check_the_end(self._frontend.places_that_keep(ended))
