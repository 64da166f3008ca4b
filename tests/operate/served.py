"""Traces of real engines, with the times that a server's recording would have."""

import datetime as dt
import json

import vllm_trace
from tests.support import NEWEST, events_of, scenario
from vllm_trace.traces import events as ev
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.format.segments import pack

NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC).timestamp()


def as_if_served(source, target, *, events_a_segment=10**9):
    """Each batch takes a second, and request b arrives 0.56 s before the scheduler gets it."""
    events, stream, prompts = [], layout.new_stream(target), PromptIndex()
    seconds = 0
    for number, (step, _, event) in enumerate(events_of(source)):
        seconds += isinstance(event, ev.ModelOutput)
        time_us = seconds * 10**6 + number
        if isinstance(event, ev.Start):
            event = ev.Start({k: it for k, it in event.fields.items() if k not in ("title", ev.HAS_REPLAY_TIMES)})
        elif isinstance(event, ev.Submit):
            event.fields["arrival_time"] = NOON + time_us / 1e6 - 0.56 * (event.request_id == "b")
        events.append(ev.Stamped(step, time_us, event))
    cuts = [n for n, it in enumerate(events) if ev.is_entry(it.event)][events_a_segment::events_a_segment]
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, None], strict=True), 1):
        (stream / layout.segment_name(number, layout.PACKED)).write_bytes(pack(number, events[start:stop], prompts))
    return vllm_trace.open_trace(target)


def served(session, folder, script, tables="", **options):
    session.replay(scenario(folder, NEWEST, script, tables), output=folder / "replayed", worker=False)
    return as_if_served(folder / "replayed", folder / "run", **options)


def everything(opened):
    return vllm_trace.find_requests(opened, slowest=10**6).requests


def with_words(session, folder):
    """A trace, and a tokenizer in which 7 is the word w7. Token 900 is an escape code, and 901 has accents."""
    script = """
    {do="submit", id="a", prompt="100-179", max_tokens=30, says="500-529"}, {do="step", times=3},
    {do="submit", id="b", prompt="100-179 7 8", max_tokens=40, says="900 901", sampling={temperature=0.5}},
    {do="submit", id="stops", prompt="300", max_tokens=40, says="600-639", sampling={stop=["w601 w6"]}},
    {do="submit", id="hangs up", prompt="301", max_tokens=40, sampling={stop=["never"]}}, {do="step", times=4},
    {do="abort", id="stops"}, {do="abort", id="hangs up"},
    """
    served(session, folder, script, "[model]\nvocab_size = 1000", events_a_segment=7)
    vocabulary = {{900: "\x1b[2J[red]", 901: "Été"}.get(it, f"w{it}"): it for it in range(1000)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    return folder / "run", folder
