"""Scenarios run vLLM's data-parallel ranks, coordinator and load balancer, and a fault in them breaks a rule."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    ROOT,
    TRACE,
    assert_the_fault_breaks_its_rule,
    events_of,
    every_release,
    in_ci,
    make_patch,
    scenario,
    trace_json,
)
from tests.support.terminal import Terminal
from vllm_trace.replayer.run.ranks import checks
from vllm_trace.traces import events as ev
from vllm_trace.traces.format.writer import StreamWriter, new_trace
from vllm_trace.traces.scenario.reader import parse_scenario, read_scenario
from vllm_trace.traces.scenario.writer import scenario_text

TWO = "[engine]\ndata_parallel_size = 2\n"
CORE, COORDINATOR, CLIENT = (f"vllm/v1/engine/{it}.py" for it in ("core", "coordinator", "core_client"))
A, B = (f'{{do="submit", id="{it}", prompt="100-119", max_tokens={n}}},' for it, n in (("a", 2), ("b", 6)))
DRAIN, RESUME = '{do="drain"},', '{do="call", method="resume_scheduler"},'
PAUSE = '{do="call", method="pause_scheduler", args=["keep", false]},'
ON_1 = '{do="submit", id="c", prompt="300-303", max_tokens=9, rank=1},'
ABORT = '{do="step", times=2}, {do="abort", id="c"},'
SLEEP = '{do="call", method="sleep", args=[1, "keep"]}, {do="drain"}, {do="call", method="wake_up"},'
BUGS = ROOT / "benchmarks/bugs"


def streams_of(path):
    return [vllm_trace.open_trace(path, it) for it in vllm_trace.open_trace(path).streams]


@every_release
def test_two_waves_are_spread_over_the_ranks_and_replay_together(session, tmp_path, release):
    source = scenario(tmp_path, release, A + B + DRAIN + PAUSE + DRAIN + RESUME + ON_1 + ABORT, TWO)
    result = session.replay(source, output=tmp_path / "run", worker=False)
    assert (result.outcome, result.warnings) == ("clean", ()), result.reason
    assert [vllm_trace.summarize(it).requests for it in streams_of(tmp_path / "run")] == [["a"], ["b", "c"]]
    again = session.replay(tmp_path / "run")
    assert (again.outcome, again.exact, again.steps, again.warnings) == ("clean", True, result.steps, ()), again.reason
    alone = session.replay(tmp_path / "run", stream="engine-1")
    assert (alone.outcome, alone.exact, 0 < alone.steps < result.steps) == ("clean", True, True)


def test_the_worker_runs_the_dummy_batches_and_the_ranks_are_shown_side_by_side(session, tmp_path):
    result = session.replay(scenario(tmp_path, NEWEST, A + B, TWO), output=tmp_path / "run")
    assert (result.outcome, result.worker) == ("clean", True), result.reason
    turns = trace_json("show", tmp_path / "run", "--ranks", "--step", "1")[1]["turns"]
    assert [(it["wave"], it["turn"]) for it in turns[:3]] == [(0, 1), (0, 2), (0, 3)]
    tokens = [[own["tokens"] for own in it["ranks"]] for it in turns[:7]]
    assert tokens == [[20, 20], [1, 1], [0, 1], [0, 1], [0, 1], [0, 1], [0, 0]]
    assert "submit b" in turns[0]["ranks"][1]["before"]
    with Terminal([TRACE, "view", tmp_path / "run", "--no-replay", "--step", "1"]) as terminal:
        terminal.wait_for("Request a", 60)
        terminal.type("R")
        terminal.wait_for("dummy batch", 60)


def test_offline_ranks_each_get_every_request(session, tmp_path):
    source = scenario(tmp_path, NEWEST, A + PAUSE + B + DRAIN + RESUME, "offline = true\n" + TWO)
    assert session.replay(source, output=tmp_path / "run", worker=False).outcome == "clean"
    assert [vllm_trace.summarize(it).generated_tokens for it in streams_of(tmp_path / "run")] == [8, 8]


FAULTS = {
    "no dummy batch": (
        *(checks.ALL_COME, A, TWO, CORE),
        ("                    self.execute_dummy_batch()\n", "                    pass\n"),
    ),
    "no wake-up": (
        *(checks.ALL_COME, A, TWO, COORDINATOR),
        ("self._send_start_wave(publish_back, wave, eng_index)", "pass"),
    ),
    "the coordinator misses the end of a wave": (
        *(checks.ALL_COME, A + DRAIN + B, TWO, COORDINATOR),
        ("current_wave = new_wave\n                                engines_running = False", "current_wave = new_wave"),
    ),
    "a wave never ends": (checks.WAVES_END, A, TWO, CORE, ("        return has_unfinished\n", "        return True\n")),
    "a dummy batch in sleep": (
        *(
            checks.DUMMIES_AWAKE,
            SLEEP.replace(DRAIN, DRAIN + '{do="call", method="sleep", args=[1]},' + DRAIN) + A,
            TWO,
        ),
        *(CORE, ("elif not self.model_executor.is_sleeping:", "else:")),
    ),
    "the coordinator is never ready": (
        *(checks.READY, A, TWO, COORDINATOR),
        ('to engines.\n            publish_back.send(b"READY")', "to engines."),
    ),
    "the coordinator raises": (
        *(checks.NOTHING_RAISED, A, TWO, COORDINATOR),
        ("assert not outputs.outputs", "assert outputs.outputs"),
    ),
    "an abort goes astray": (
        *(checks.ROUTED, ON_1 + ABORT, TWO, CLIENT),
        (
            "await self._abort_requests(request_ids, engine)",
            "await self._abort_requests(request_ids, self.core_engine)",
        ),
    ),
    "all go to one rank": (checks.SPREAD, A + B, TWO, CLIENT, ("if score < min_score:", "if idx == 0:")),
    "counts are stale": (
        *(checks.COUNTS_ARE_TRUE, A, TWO, CLIENT),
        ("self.lb_engines = sliced_counts", "pass"),
    ),
    "counts are published late": (
        *(checks.PUBLISHED, ON_1 + '{do="step", times=2}, {do="wait", seconds=1},', TWO, COORDINATOR),
        ("self.stats_update_interval_ms if stats_changed else 5000", "5000"),
    ),
    "an output is lost": (
        *(checks.PASSED_ON, A, TWO, CLIENT),
        (
            "                    if outputs.outputs or outputs.scheduler_stats:\n",
            "                    if outputs.scheduler_stats and not outputs.finished_requests:\n",
        ),
    ),
    "a request stays in flight": (
        *(checks.BALANCER_FORGETS, A, TWO, CLIENT),
        ("self.reqs_in_flight.pop(req_id, None)", "self.reqs_in_flight.get(req_id)"),
    ),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "no wake-up", "an abort goes astray"))
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    after = [checks.COUNTS_ARE_TRUE] if fault == "the coordinator misses the end of a wave" else []
    assert_the_fault_breaks_its_rule(session, tmp_path, FAULTS[fault], after=after)


def test_ranks_that_enter_different_collectives_are_named_with_them(session):
    source = replace(read_scenario(BUGS / "39366-wave-meets-a-collective.toml"), vllm="0.20.1")
    failure = session.replay(source, worker=False).failure
    assert failure.rule == checks.SAME_COLLECTIVES.words
    assert failure.message == "rank 0 enters the client's collective, and rank 1 enters a dummy batch"


@pytest.fixture(scope="module")
def hung(session, tmp_path_factory):
    """A real bug: a paused rank wakes its peer, and never joins it."""
    folder = tmp_path_factory.mktemp("hung")
    source = replace(read_scenario(BUGS / "37024-old-wave-wakes-the-peers.toml"), vllm="0.17.1")
    return source, session.replay(source, output=folder / "run", bisect=True, worker=False), folder / "run"


def test_a_hang_names_each_ranks_place_and_is_found_again_in_the_recordings(session, hung, tmp_path):
    _, result, run = hung
    places = "rank 0 waits in a dummy batch (wave 1, paused); rank 1 is idle (wave 1, paused)"
    assert (result.failure.rule, result.failure.message, result.failure.engine) == (
        checks.ALL_COME.words,
        places,
        "rank 0",
    )
    assert any("START_DP_WAVE" in it.text for it in result.bisect.history)
    assert session.replay(run).failure.message == places
    done = session.redact(run, tmp_path / "copy")
    assert (done.proven, done.redacted.failure.message) == (True, places), done.reason


def as_a_servers(run, target, seconds_until_the_end):
    """Without the marks of a scenario. With None, the ranks were killed."""
    with new_trace(target) as folder:
        for trace in streams_of(run):
            writer = StreamWriter(folder)
            for it in trace.events():
                if isinstance(it.event, ev.Start):
                    writer.add(
                        it._replace(
                            event=ev.Start(
                                {k: v for k, v in it.event.fields.items() if k not in ("title", ev.HAS_REPLAY_TIMES)}
                            )
                        )
                    )
                elif not isinstance(it.event, ev.End):
                    writer.add(it)
                elif seconds_until_the_end is not None:
                    writer.add(it._replace(time_us=it.time_us + seconds_until_the_end * 10**6))
            writer.close()
    return target


@pytest.mark.parametrize(("seconds", "outcome"), [(60, "failed"), (0, "unknown"), (None, "unknown")])
def test_a_servers_rank_has_hung_only_if_its_peer_stayed_idle_for_long(session, hung, tmp_path, seconds, outcome):
    result = session.replay(as_a_servers(hung[2], tmp_path / "run", seconds))
    assert result.outcome == outcome, result.reason
    assert "rank 0 waits in a dummy batch" in (result.failure.message if result.failure else result.reason)


def test_a_fix_is_fixed_and_ranks_that_never_wake_each_other_are_not(session, hung, tmp_path):
    old = "            elif not self.engines_running:\n"
    fix = make_patch(tmp_path, "0.17.1", CORE, (old, old.replace(":", " and not self.is_scheduler_paused():")))
    result = session.replay(hung[0], patches=[fix], worker=False)
    assert result.verdict == "fixed", result.reason
    cheat = make_patch(tmp_path, "0.17.1", CORE, ("if exclude_eng_index != self.engine_index and (", "if False and ("))
    assert session.replay(hung[0], patches=[cheat], worker=False).verdict != "fixed"


def test_a_hang_is_shrunk_to_what_it_needs(session, hung, tmp_path):
    noisy = parse_scenario(scenario_text(hung[0]).replace('["stats"]', '["outputs", "stats"]'), Path("noisy"))
    (tmp_path / "noisy.toml").write_text(scenario_text(replace(noisy, engine={"data_parallel_size": 3})))
    session.shrink(tmp_path / "noisy.toml", tmp_path / "small.toml", worker=False, jobs=1)
    text = (tmp_path / "small.toml").read_text()
    assert ("data_parallel_size = 2" in text, "outputs" in text, "pause_scheduler" in text) == (True, False, True)


def test_a_trace_that_lacks_a_rank_is_replayed_alone_and_says_so(session, hung, tmp_path):
    with new_trace(tmp_path / "run") as folder:
        writer = StreamWriter(folder)
        for it in events_of(hung[2]):
            writer.add(it)
        writer.close()
    result = session.replay(tmp_path / "run")
    assert (result.exact, "a hang is not seen" in result.warnings[0].message) == (True, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"script = [{ON_1}]", "`rank` is for data-parallel ranks"),
        (f"offline = true\nscript = [{A}]", "`offline` is for data-parallel ranks"),
        (f"script = [{ON_1.replace('rank=1', 'rank=2')}]\n{TWO}", "there is no rank 2"),
        (f"script = [{A}]\n{TWO.replace('2', '9')}", "from 1 to 8"),
        (f"script = [{A}]\n{TWO.replace('2', '[2]')}", "from 1 to 8"),
        (f"script = [{A}{A}]\n{TWO}", "submitted twice"),
        (f'script = [{A}{PAUSE}{RESUME}{{do="collective"}}]\n{TWO}', "Call pause_scheduler or sleep before it"),
        (f'script = [{A}{{do="hold", queues=["reads"]}}]\n{TWO}', "is the frontend's"),
        (f"frontend = true\nscript = [{A}]\n{TWO}", "not run with `frontend`"),
        (f"offline = true\nscript = [{ON_1}]\n{TWO}", "Drop `rank` and `hold`"),
        (f'script = [{{do="submit", id="a", prompt="7", kv_save=true}}]\n{TWO}', "not run with a KV connector"),
    ],
)
def test_what_ranks_cannot_do_is_refused(text, words):
    with pytest.raises(vllm_trace.InputError, match=re.escape(words)):
        parse_scenario(text, Path("it.toml"))
