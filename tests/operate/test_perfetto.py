"""Perfetto's own trace processor reads an exported timeline without an error, and finds in it what was meant.

These tests need Node.js, and the extra `perfetto` of this package.
"""

import itertools
import json
from collections import Counter

import pytest

import vllm_trace
from tests.operate.served import served
from tests.support import TESTS, case
from vllm_trace.traces import events as ev

pytestmark = pytest.mark.matrix

ERRORS = "SELECT name, value FROM stats WHERE value > 0 AND severity != 'info'"
SLICES = """
SELECT process.name AS process, thread.name AS track, slice.name, ts, dur, depth,
       EXTRACT_ARG(slice.arg_set_id, 'args.tokens') AS tokens
FROM slice JOIN thread_track ON track_id = thread_track.id JOIN thread USING (utid) JOIN process USING (upid)
ORDER BY ts, depth
"""
COUNTERS = """
SELECT process.name AS process, track.name, ts, value
FROM counter JOIN process_counter_track AS track ON track_id = track.id JOIN process USING (upid) ORDER BY ts
"""


@pytest.fixture(scope="module")
def query():
    pytest.importorskip("perfetto", reason="pip install '.[perfetto]'")
    from tests.operate.trace_processor import query

    return query


def as_perfetto_reads_it(query, session, source, file):
    """The slices, once they are known to be those in the file. And the counter's values."""
    session.export(source, file, to="perfetto")
    errors, slices, counters = query(file, ERRORS, SLICES, COUNTERS)
    assert errors == []
    written = json.loads(file.read_text())["traceEvents"]
    names = {(it["pid"], it["tid"]): it["args"]["name"] for it in written if it["ph"] == "M"}
    meant = [
        (names[it["pid"], 0], names[it["pid"], it["tid"]], it["name"], it["ts"] * 1000, it.get("dur", 0) * 1000)
        for it in written
        if it["ph"] in "Xi"
    ]
    assert Counter(tuple(it.values())[:5] for it in slices) == Counter(meant)
    assert [it for it in slices if it["depth"] > (not it["dur"])] == [], "only an instant lies inside a slice"
    assert {(it["process"], it["name"]) for it in counters} == {("Engine", "Scheduled tokens")}
    return slices, [it["value"] for it in counters]


def on(track, slices):
    return [it["name"] for it in slices if it["track"] == track]


@pytest.mark.parametrize("name", ["from-an-h100", "from-a-checkpoint-2", "format-1"])
def test_a_recording_has_each_step_each_request_and_the_scheduled_tokens(query, session, tmp_path, name):
    opened = vllm_trace.open_trace(TESTS / "samples" / f"{name}.zip")
    slices, counter = as_perfetto_reads_it(query, session, opened, tmp_path / "it.json")
    batches = {step: sum(it.num_scheduled_tokens) for step, _, it in opened.events() if isinstance(it, ev.Schedule)}
    steps = {it["name"]: it["tokens"] for it in slices if it["track"] == "Steps" and it["name"].startswith("step ")}
    assert steps == {f"step {step}": tokens for step, tokens in batches.items() if tokens}
    assert {it["track"] for it in slices if it["process"] == "Requests"} == set(vllm_trace.summarize(opened).requests)
    assert sum(it["tokens"] or 0 for it in slices if it["process"] == "Requests") == sum(batches.values())
    values = [now for before, now in itertools.pairwise([1, *batches.values()]) if before or now]
    assert counter == [*values, 0], "it falls to 0 when the engine idles, and at the end"


def test_a_crash_stands_on_the_track_of_its_request(query, session, tmp_path):
    slices, _ = as_perfetto_reads_it(query, session, "example:42492", tmp_path / "it.json")
    assert on("a", slices) == ["waiting", "submit", "prefill", "finished: abort"]
    assert on("a (use 2)", slices) == ["waiting", "submit", "prefill", "CRASH: AssertionError"]


def test_a_scenario_has_its_preemptions_and_another_its_finding(query, session, tmp_path):
    slices, _ = as_perfetto_reads_it(query, session, case("healthy-preemption"), tmp_path / "busy.json")
    assert {it["track"] for it in slices} == {"Steps", *"abcde"} and "preempted" in {it["name"] for it in slices}
    slices, _ = as_perfetto_reads_it(query, session, case("43226"), tmp_path / "bug.json")
    assert {"loading KV", "KV loaded", "BROKEN: lifetime"} <= set(on("a", slices))


def test_a_request_begins_at_its_arrival_and_its_id_stays_text(query, session, tmp_path):
    script = """{do="submit", id="é \\"日本\\" 🙂", prompt="100-139", max_tokens=4}, {do="step"},
    {do="submit", id="b", prompt="200-239", max_tokens=2}"""
    slices, _ = as_perfetto_reads_it(query, session, served(session, tmp_path, script), tmp_path / "it.json")
    first = next(it for it in slices if it["track"] == "b")
    assert (first["name"], round(first["dur"] / 1e9, 2)) == ("on its way to the scheduler", 0.56)
    assert on('é "日本" 🙂', slices)[-1] == "finished: length"


def test_the_processor_counts_an_error_in_a_bad_timeline(query, tmp_path):
    (tmp_path / "it.json").write_text('{"traceEvents": [{"ph": "X", "name": "a", "pid": 1, "tid": 1, "dur": 1}]}')
    assert query(tmp_path / "it.json", ERRORS) != [[]]
