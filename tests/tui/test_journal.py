"""Reading a run in any order gives what reading it from its start does."""

import random

import pytest

import vllm_trace
from tests.support import NEWEST, events_of, scenario, source_of
from tests.support.random_scenarios import random_scenario
from vllm_trace.replayer.journal.conditions import Condition
from vllm_trace.replayer.journal.filling import filled
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.traces import events as ev
from vllm_trace.traces.format import layout
from vllm_trace.traces.format.prompts import PromptIndex
from vllm_trace.traces.format.seek import Steps, by_step
from vllm_trace.traces.format.segments import pack
from vllm_trace.tui.state_text import change_of, scheduler_and_worker

NINE = ", ".join(f'{{do="submit", id="r{n}", prompt="{n}00-{n}20", max_tokens=150}}' for n in range(1, 10))


@pytest.fixture(scope="module")
def long(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    source = scenario(folder, "0.17.1", NINE, "[engine]\nasync_scheduling = true\nmax_num_seqs = 3")
    assert session.replay(source, output=folder / "trace").steps > 450
    return folder / "trace"


def in_segments(source, target, dice):
    events, stream, prompts = events_of(source), layout.new_stream(target), PromptIndex()
    cuts = sorted(dice.sample([n for n, it in enumerate(events) if ev.is_entry(it.event)], 12))
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, None], strict=True), 1):
        (stream / layout.segment_name(number, layout.PACKED)).write_bytes(pack(number, events[start:stop], prompts))
    return vllm_trace.open_trace(target)


@pytest.mark.parametrize("seed", range(3))
def test_seeking_finds_each_steps_events(long, tmp_path, seed):
    dice = random.Random(seed)
    trace, expected = in_segments(long, tmp_path / "trace", dice), {}
    for _, step, event in by_step(trace.events()):
        expected.setdefault(step, []).append(event)
    steps = Steps(trace)
    assert steps.last == vllm_trace.summarize(trace).steps
    for step in dice.sample(range(1, steps.last + 1), steps.last):
        assert steps.at(step) == expected[step]


def test_seeking_reads_what_is_left_of_a_damaged_trace(long, tmp_path):
    whole = Steps(in_segments(long, tmp_path / "trace", random.Random(0)))
    first, last = whole.at(1), whole.last
    *_, missing, cut = sorted((tmp_path / "trace/engine-0").iterdir())
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 3])
    steps = Steps(vllm_trace.open_trace(tmp_path / "trace"))
    assert steps.at(1) == first
    assert 0 < steps.last < last
    assert steps.at(steps.last)


def test_the_lanes_in_a_window_are_those_that_live_in_it(session, long):
    with filled(Subject(str(long)), session.fill) as journal:
        every = journal.lanes_in(range(journal.last_step + 1))
        assert [lane.id for lane in every] == [f"r{n}" for n in range(1, 10)]
        for start in range(1, journal.last_step, 17):
            living = [it for it in every if it.first < start + 5 and it.last >= start]
            assert journal.lanes_in(range(start, start + 5)) == living


def test_a_second_look_needs_no_replay(session, long):
    with filled(Subject(str(long)), session.fill) as journal:
        state = journal.state(("r5", 0), 200)
    assert (state["status"], state["worker.num_computed_tokens"] > 21) == ("RUNNING", True)
    again = Journal(Subject(str(long)))
    assert (again.is_whole, again.state(("r5", 0), 200)) == (True, state)
    again.close()


def test_each_pipeline_stage_has_a_column_with_its_state_slots(session, tmp_path):
    script = '{do="submit", id="a", prompt="100-107", max_tokens=4}'
    source = scenario(tmp_path, NEWEST, script, "[engine]\npipeline_parallel_size = 2\n[model]\nmamba = true")
    with filled(Subject(str(source)), session.fill) as journal:
        step = next(n for n, _, now in journal.changes(("a", 0)) if now.get("worker.tokens_in_the_state") == [8])
        scheduler, *stages = scheduler_and_worker(change_of(journal, ("a", 0), step))
    assert [it.title for it in stages] == ["stage 0", "last stage"]
    assert [it.after["tokens_in_the_state"] for it in stages] == [[8], [8]]
    assert all(set(it.after["state_slots"]) < set(scheduler.after["block_ids"]) for it in stages)


@pytest.mark.parametrize(("engine", "is_kept"), [(None, True), ("0.35.0", True), (".", False), ("latest", False)])
def test_no_verdict_is_kept_for_code_that_may_change(monkeypatch, engine, is_kept):
    monkeypatch.chdir(source_of("0.17.1"))
    journal = Journal(Subject("example:42492", vllm=engine))
    journal.close()
    assert journal.folder.exists() == is_kept


@pytest.mark.parametrize("seed", range(8))
def test_the_states_agree_with_what_was_scheduled(session, tmp_path, seed):
    (tmp_path / "run.toml").write_text(random_scenario(seed, "0.17.1"))
    with filled(Subject(str(tmp_path / "run.toml")), session.fill) as journal:
        for lane in journal.lanes_in(range(journal.last_step + 1)):
            forwards = list(journal.changes(lane.life))
            assert forwards == list(journal.changes(lane.life, journal.last_step + 1, -1))[::-1]
            for step, before, after in forwards:
                assert (journal.state(lane.life, step - 1), journal.state(lane.life, step)) == (before, after)
        batches = [(step, it) for step in range(1, journal.last_step + 1) for it in journal.events(step)]
        for step, batch in ((step, it) for step, it in batches if isinstance(it, ev.Schedule)):
            for request_id, tables in zip(batch.req_ids, batch.block_ids, strict=True):
                state = journal.state((request_id, 0), step)
                assert state["worker.row"] is not None
                assert "status" not in state or {it for table in tables or () for it in table if it} <= set(
                    state["block_ids"]
                )


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("num_tokens < 0", False),
        ("0 < num_tokens <= 8 and status == RUNNING", True),
        ("not status in [WAITING, 'PREEMPTED']", True),
        ("worker.row == none or len(block_ids) + 1 > 9", True),
        ("-1 in block_ids", False),
        ("num_tokens > worker.row", False),
        ("queue == 'running'", False),
    ],
)
def test_a_condition(text, holds):
    state = {"status": "RUNNING", "num_tokens": 8, "block_ids": [3], "worker.row": None}
    assert Condition(text, [*state, "queue"]).holds(state) == holds
