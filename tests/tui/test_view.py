"""What the viewer shows: snapshots at both sizes, and the way to the cause of each founding bug."""

import contextlib
import fcntl
import re

import pytest

from tests.support import ROOT, TESTS, TRACE, assert_refused, case, events_of, scenario, trace, write_trace
from tests.support.terminal import Terminal
from tests.support.viewing import LARGE, SMALL, press, screen_of, until, viewing, with_its_fix, words_on
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.traces import events as ev
from vllm_trace.traces.format import layout, spools
from vllm_trace.tui.app import TraceApp
from vllm_trace.tui.keys import KEYS
from vllm_trace.tui.position import Position

SCREENS = {
    "42492": (["example:42492"], []),
    "42760-findings": (["example:42760"], ["4"]),
    "43226-two-runs": (with_its_fix("43226"), []),
}
CAUSES = {
    "42492": (["2"], "ModelRunnerOutput of step 1, applied 1 step later ▸ a [500], made for the earlier request"),
    "43226": ([], "blocks [1, 2] were freed, but the connector has not yet reported their save"),
    "42760": ([], "batch 3 was made for a turn that has since stopped"),
    "42490": (["f"], "the model gets token id -1 at position"),
}


@pytest.mark.parametrize("size", [SMALL, LARGE], ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", SCREENS)
async def test_a_screen_is_as_its_snapshot(session, request, name, size):
    subjects, keys = SCREENS[name]
    snapshot = TESTS / f"screens/{name}-{size[0]}x{size[1]}.txt"
    async with viewing(session, *subjects, size=size) as pilot:
        await press(pilot, *keys)
        if request.config.getoption("--update-screens"):
            snapshot.write_text(screen_of(pilot))
        assert screen_of(pilot) == snapshot.read_text()


@pytest.mark.parametrize("bug", CAUSES)
async def test_a_founding_bug_opens_at_its_first_bad_step_and_few_keys_show_the_cause(session, bug):
    first_bad, (keys, cause) = session.replay(f"example:{bug}", bisect=True).bisect, CAUSES[bug]
    async with viewing(session, f"example:{bug}") as pilot:
        position = pilot.app.viewer.position
        assert (position.step, position.life[0]) == (first_bad.first_bad_step, first_bad.request)
        await press(pilot, *keys)
        assert cause in words_on(pilot)


async def test_the_traceback_has_the_lines_around_the_one_that_raised(session):
    async with viewing(session, "example:42492", size=LARGE) as pilot:
        await press(pilot, "4", "z")
        assert re.search(r" 52 +request.num_output_placeholders -= .*\n +▸ +53 +assert", screen_of(pilot))


async def test_lanes_show_each_phase(session, tmp_path):
    script = """{do="submit", id="load", prompt="100-139", max_tokens=2, kv_load=16}, {do="step", times=3},
    {do="kv_done", loaded=["load"]}, {do="submit", id="chat", prompt="5-8", max_tokens=3, resumable=true},
    {do="step", times=5}, {do="update", id="chat", prompt="9-12", max_tokens=3}"""
    async with viewing(session, scenario(tmp_path, "0.17.1", script), size=LARGE) as pilot:
        assert re.search(r"load +\+kkk(kkkk)+t···░░░░\|", screen_of(pilot))
        assert re.search(r"chat +\+░░░────\|iii(iiii)*u░░░────\|iii", screen_of(pilot))
    async with viewing(session, case("healthy-preemption"), size=LARGE) as pilot:
        assert re.search(r"[─═]p+[░▓]", screen_of(pilot))
        assert pilot.app.viewer.position.step == pilot.app.viewer.position.last_step


@pytest.mark.matrix
async def test_the_runs_of_two_releases_open_where_they_part(session):
    source = str(case("49377"))
    async with viewing(session, Subject(source, vllm="0.17.1"), Subject(source, vllm="0.35.0")) as pilot:
        assert "The runs part here." in words_on(pilot)
    async with viewing(session, "example:42492", "example:42492") as pilot:
        await press(pilot, "g")
        assert "The runs never part." in words_on(pilot)


async def test_it_follows_a_recording_and_its_replay(session, tmp_path):
    session.replay(
        scenario(tmp_path, "0.17.1", '{do="submit", id="a", prompt="5-9", max_tokens=9}'), output=tmp_path / "whole"
    )
    stream, events = layout.new_stream(tmp_path / "growing"), events_of(tmp_path / "whole")

    def record(segment, wanted):
        frames = [spools.frame(it) for it in events if ev.step_of(it.event, it.step) in wanted]
        with (stream / layout.segment_name(segment, layout.SPOOL)).open("ab") as spool:
            spool.write(spools.MAGIC * (not spool.tell()) + spools.block(frames, 0))

    with (stream / layout.LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record(1, range(4))
        with contextlib.closing(Journal(Subject(str(stream.parent), follows=True))) as journal:
            async with TraceApp(Position([journal]), journal.fill_in_the_background).run_test(size=SMALL) as pilot:
                await until(pilot, "following step 3 of 3 ● live")
                record(1, range(4, 6))
                record(2, range(6, 8))
                await until(pilot, "step 7 of 7 ● live")
                await press(pilot, "left", "left", "left")
                await until(pilot, "num_computed_tokens 7 → 8")
                record(2, range(8, 99))
                lock.close()
                await until(pilot, "CLEAN step 4 of 10")


def test_in_a_terminal_it_opens_with_no_engine_and_no_network_and_obeys_no_id(tmp_path, offline):
    hostile = "\x1b]0;owned\x07[bold]"

    def renamed(value):
        return list(map(renamed, value)) if isinstance(value, list) else hostile if value == "a" else value

    events = [it._replace(event=type(it.event)(*map(renamed, it.event))) for it in events_of("example:42492")]
    environment = {"VLLMTRACE_CACHE": str(tmp_path / "cache"), "NO_COLOR": "1", **offline}
    with Terminal([TRACE, "view", write_trace(tmp_path / "run", events)], LARGE, environment) as terminal:
        terminal.wait_for(r"abort \x1b]0;owned\x07[bold]")
        terminal.wait_for("can't be had")
        terminal.wait_for("made for the earlier request")
        terminal.type("q")
        assert terminal.exit_code() == 0
    assert b"\x1b]0;owned" not in terminal.raw
    assert all(len(set(it)) == 1 for it in re.findall(rb"[34]8;2;(\d+);(\d+);(\d+)", terminal.raw))
    assert not re.search(rb"\x1b\[(\d+;)?3[1-6]m|[34]8;5;(?!(0|7|8|15|16|23[1-9]|2[45]\d)[;m])", terminal.raw)


def test_one_key_leaves_for_the_debugger_and_comes_back_to_the_same_step():
    with Terminal([TRACE, "view", "example:42492", "--step", "1"]) as terminal:
        terminal.wait_for("step 1 of 2")
        terminal.type(":2\r")  # faster than the question can open
        terminal.wait_for("step 2 of 2")
        terminal.type("hd")
        terminal.wait_for("(Pdb)")
        terminal.type("p type(self).__name__, [it.num_prompt_tokens for it in self.waiting]\r")
        terminal.wait_for("('AsyncScheduler', [8])")
        terminal.type("q\r")
        terminal.wait_for("step 1 of 2")
        terminal.type("q")
        assert terminal.exit_code() == 0


@pytest.mark.matrix
def test_pdb_stops_at_the_first_bad_step_and_again_where_vllm_raises():
    typed = "p self.requests['a'].num_prompt_tokens\nwhere\ncontinue\np request.num_output_placeholders\n"
    done = trace("replay", "example:42492", "--pdb", input=typed)
    assert done.returncode == 1
    assert re.search(
        r"about to schedule step 2.*\(Pdb\) 20\n.*step_with_batch_queue.*\(Pdb\) -1\n", done.stdout, re.DOTALL
    )
    assert "vllm_trace/" not in done.stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("view example:42492", "needs a terminal"),
        ("view nowhere", "does not exist"),
        ("view example:42492 --patch nowhere.patch", "does not exist"),
        ("view example:42492 --vllm 0.17.1..0.20.1", "is a range"),
        ("view example:42492 --vllm 0.35.0 --no-replay", "--no-replay doesn't go with"),
        ("replay example:42492 --step 1", "Add --pdb"),
        ("replay example:42492 --pdb --json", "--pdb doesn't go with --json"),
    ],
)
def test_bad_input_is_refused_before_the_screen_opens(command, words):
    assert_refused(trace(*command.split()), words)


def test_show_prints_the_viewers_lines(session):
    shown = " ".join(trace("show", "example:42492", "--step", "2").stdout.split())
    for line in (
        "ModelRunnerOutput of step 1, applied 1 step later a [500], made for the earlier",
        "a#2 status - → RUNNING",
    ):
        assert line in shown
    assert "num_output_placeholders - → -1" in trace("show", "example:42492", "--request", "a").stdout
    assert "What changed" not in trace("show", "example:42492", "--step", "2", "--no-state").stdout


def test_the_manual_names_every_key():
    page = (ROOT / "docs/view.md").read_text()
    assert [it.shown for it in KEYS if any(f"`{key}`" not in page for key in it.shown.split())] == []
