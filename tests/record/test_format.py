"""The trace format: readable by others, stable, and safe when it is cut, damaged or hostile."""

import re
import shutil
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vllm_trace
from tests.support import ROOT, TESTS, altered, events_of, trace, write_trace
from vllm_trace.recorder.budget import Budget
from vllm_trace.recorder.store import Store
from vllm_trace.traces import events as ev
from vllm_trace.traces.format import layout, segments, spools
from vllm_trace.traces.format.columns import SCHEMA
from vllm_trace.traces.format.prompts import PromptIndex, Prompts
from vllm_trace.traces.format.spools import read_spool
from vllm_trace.traces.limits import Damaged

SAMPLES = TESTS / "samples"
SAMPLE = SAMPLES / f"format-{ev.FORMAT}.zip"
DOCS = (ROOT / "docs/format.md").read_text()
SEGMENT = zipfile.ZipFile(SAMPLE).read("engine-0/000001.arrow")
EVENTS = events_of(SAMPLE)
BLOCKS = [spools.block([spools.frame(it)], 0) for it in EVENTS]
SPOOL = spools.MAGIC + b"".join(BLOCKS)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("version", range(1, ev.FORMAT + 1))
def test_the_sample_of_each_format_opens_whole_and_replays(session, version):
    sample = SAMPLES / f"format-{version}.zip"
    summary = vllm_trace.summarize(vllm_trace.open_trace(sample))
    assert (summary.format, summary.ended, summary.truncated, len(summary.requests)) == (version, "clean", None, 8)
    result = session.replay(sample)
    assert (result.outcome, result.exact, result.steps) == ("clean", True, summary.steps), result.reason


@pytest.mark.parametrize("version", range(2, ev.FORMAT + 1))
def test_the_checkpoint_of_each_format_restores(session, version):
    result = session.replay(SAMPLES / f"from-a-checkpoint-{version}.zip", worker=True)
    assert (result.outcome, result.exact, result.first_step) == ("clean", True, 31), result.reason


def test_the_query_of_the_docs_needs_none_of_our_code(tmp_path, monkeypatch):
    zipfile.ZipFile(SAMPLE).extractall(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
    names = {}
    exec(code, names)
    trace = vllm_trace.open_trace("run")
    requests = [vllm_trace.find_request(trace, it) for it in vllm_trace.summarize(trace).requests]
    assert "vllm_trace" not in code
    assert dict(names["tokens"].fetchall()) == {it.id: it.output_token_ids for it in requests}
    assert names["events"].num_rows == len(EVENTS)


def test_the_docs_name_every_column_kind_and_header_field():
    names = [*SCHEMA.names, *ev.KINDS, *EVENTS[0].event.fields]
    assert [name for name in names if f"`{name}`" not in DOCS] == []


def read_packed(data):
    return segments.read_packed(data, Prompts(lambda number: segments.own_prompt_tokens(data)).join)


def until_damage(events):
    found = []
    try:
        for stamped in events:
            found.append(stamped)
    except Damaged:
        return found, True
    return found, False


@seeded
@given(st.integers(0, len(SEGMENT) - 1))
def test_a_segment_cut_anywhere_gives_whole_steps_and_says_so(length):
    found, damaged = until_damage(read_packed(SEGMENT[:length]))
    assert damaged
    assert found == EVENTS[: len(found)]
    assert len(found) in (0, 1, len(EVENTS)) or ev.is_entry(EVENTS[len(found)].event)


@seeded
@given(st.integers(1, SAMPLE.stat().st_size - 1))
def test_a_zip_cut_anywhere_gives_whole_steps_and_says_so(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("cut") / "run.zip"
    path.write_bytes(SAMPLE.read_bytes()[:length])
    try:
        trace = vllm_trace.open_trace(path)
    except vllm_trace.InputError:
        assert length < SAMPLE.stat().st_size / 2
        return
    found = list(trace.events())
    assert found == EVENTS[: len(found)]
    assert "is truncated after step" in vllm_trace.summarize(trace).truncated


def test_a_cut_loses_only_the_record_batch_that_it_falls_in():
    file = pa.ipc.open_file(SEGMENT)
    last = file.get_batch(file.num_record_batches - 1).num_rows
    footer = int.from_bytes(SEGMENT[-10:-6], "little") + 10
    assert len(until_damage(read_packed(SEGMENT[:-footer]))[0]) == len(EVENTS)
    assert len(until_damage(read_packed(SEGMENT[: -footer - 100]))[0]) == len(EVENTS) - last


@seeded
@given(st.integers(0, len(SPOOL)))
def test_a_spool_torn_anywhere_gives_every_whole_frame(length):
    found = list(read_spool(SPOOL[:length], last=True))
    used = len(spools.MAGIC) + sum(map(len, BLOCKS[: len(found) + 1]))
    assert found == EVENTS[: len(found)]
    assert used > length or found == EVENTS


@seeded
@given(st.integers(0, len(SEGMENT) - 1), st.integers(1, 255))
def test_a_flipped_byte_is_always_noticed(offset, mask):
    packed, spool = bytearray(SEGMENT), bytearray(SPOOL)
    packed[offset] ^= mask
    spool[len(spools.MAGIC) + offset * 7 % (len(SPOOL) - len(spools.MAGIC))] ^= mask
    for events in (read_packed(bytes(packed)), read_spool(bytes(spool), last=True)):
        found, damaged = until_damage(events)
        assert damaged
        assert found == EVENTS[: len(found)]


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 900), st.integers(0, 200)), min_size=1, max_size=12))
def test_shared_prefixes_are_stored_once_and_come_back_whole(tmp_path_factory, shapes):
    prompts = [
        [*range(1000 * stem, 1000 * stem + shared), *[5000 + n] * own] for n, (stem, shared, own) in enumerate(shapes)
    ]
    submits = [ev.Stamped(0, 0, ev.Submit("a", prompt, ev.QUEUE, False, {})) for prompt in prompts]
    stream, index = layout.new_stream(tmp_path_factory.mktemp("prompts")), PromptIndex()
    files = [
        segments.pack(n, it, index)
        for n, it in enumerate([EVENTS[:1], submits[:5], submits[5:] + EVENTS[-1:]], 1)
        if it
    ]
    for number, data in enumerate(files, 1):
        (stream / layout.segment_name(number, layout.PACKED)).write_bytes(data)
    assert events_of(stream.parent, ev.Submit) == submits
    distinct = len({tuple(prompt[: n + 1]) for prompt in prompts for n in range(len(prompt))})
    assert sum(len(segments.own_prompt_tokens(it)) for it in files) < distinct + 128 * len(prompts)


def test_a_token_beyond_32_bits_is_kept(tmp_path):
    odd = ev.Stamped(1, 0, ev.ModelOutput(1, ["a", "b"], [[-(2**40)], []], [], [], {}))
    assert events_of(write_trace(tmp_path, [EVENTS[0], odd]))[1] == odd


def test_whatever_a_kill_leaves_of_the_packing_reads_the_same(tmp_path):
    stream = layout.new_stream(tmp_path)
    (stream / "000001.spool").write_bytes(SPOOL + b"\x40\0\0\0torn")
    (stream / "000001.tmp").write_bytes(SEGMENT[:500])
    assert events_of(tmp_path) == EVENTS
    shutil.copy(stream / "000001.spool", tmp_path / "kept")
    Store(stream, Budget(stream, None)).seal()
    assert sorted(it.name for it in stream.iterdir()) == ["000001.arrow", "000001.window", "sealed"]
    assert events_of(tmp_path) == EVENTS
    (tmp_path / "kept").rename(stream / "000001.spool")
    assert events_of(tmp_path) == EVENTS


def test_a_missing_last_segment_is_noticed(tmp_path):
    zipfile.ZipFile(SAMPLE).extractall(tmp_path)
    (tmp_path / "engine-0/sealed").write_text("2\n")
    assert "000002.arrow is missing" in vllm_trace.summarize(vllm_trace.open_trace(tmp_path)).truncated


def test_a_trace_runs_no_code_that_it_names(session, tmp_path, monkeypatch):
    (tmp_path / "hostile.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Thing: pass\n")
    monkeypatch.chdir(tmp_path)
    popen = {"$": "object", "class": "subprocess:Popen", "fields": {"args": ["touch", str(tmp_path / "ran")]}}

    def section(start, name):
        return start.fields["config"]["fields"][name]["fields"]

    def own_scheduler(start):
        start.fields["scheduler"], section(start, "scheduler_config")["scheduler_cls"] = (
            "hostile:Thing",
            "hostile.Thing",
        )

    changes = [
        (ev.Start, own_scheduler, "unknown"),
        (
            ev.Start,
            lambda it: section(it, "structured_outputs_config").update(reasoning_parser_plugin="hostile.py"),
            "clean",
        ),
        (
            ev.Start,
            lambda it: section(it, "model_config").update(extra=popen, logits_processors=["hostile:Thing"]),
            "clean",
        ),
        (ev.Start, lambda it: it.fields["environment"].update(PYTHONPATH=".", VLLM_PLUGINS="hostile"), "clean"),
        (ev.Start, lambda it: it.fields.update(vllm="0.35.0 --find-links ."), "unknown"),
        (ev.Turn, lambda it: ev.Call("collective_rpc", ev.DIRECT, {"args": [popen]}), "unknown"),
        (ev.Turn, lambda it: ev.Turn("shutdown"), "unknown"),
    ]
    for number, (kind, change, outcome) in enumerate(changes):
        altered(SAMPLE, tmp_path / str(number), lambda it, kind=kind: isinstance(it.event, kind), change)
        result = session.replay(tmp_path / str(number))
        assert result.outcome == outcome, (number, result.reason)
    assert not (tmp_path / "ran").exists()


def test_a_trace_cannot_write_to_the_terminal(tmp_path):
    hostile = "\x1b]0;title\x07[bold]"
    altered(
        SAMPLE, tmp_path / "run", lambda it: isinstance(it.event, ev.Submit), lambda it: it._replace(request_id=hostile)
    )
    assert r"\x1b]0;title\x07[bold]" in trace("show", tmp_path / "run").stdout
