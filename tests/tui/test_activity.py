"""The viewer's overview, its search by text, time and latency, and a request's text."""

import contextlib
import shutil

import pytest

import vllm_trace
from tests.operate.served import NOON, with_words
from tests.support import TRACE, altered
from tests.support.terminal import Terminal
from tests.support.viewing import LARGE, SMALL, press, until, viewing, words_on
from vllm_trace.cli.commands.view import view
from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.tokenizer import tokenizer_for
from vllm_trace.traces.format.reader import Trace
from vllm_trace.tui.activity.access import Activity


@pytest.fixture(scope="module")
def words(session, tmp_path_factory):
    run, folder = with_words(session, tmp_path_factory.mktemp("words"))
    return run, tokenizer_for(vllm_trace.open_trace(run), str(folder))


@pytest.mark.parametrize(("size", "plots"), [(SMALL, 1), (LARGE, 7)])
async def test_a_point_of_the_overview_leads_to_its_step(session, words, size, plots):
    async with viewing(session, words[0], size=size) as pilot:
        await press(pilot, "O", "p")
        assert sum(it.display for it in pilot.app.screen.query("Plot")) == plots
        assert "Running requests: 4, in step 4" in words_on(pilot)
        await press(pilot, "right", "enter")
        assert (pilot.app.screen, pilot.app.viewer.position.step) == (pilot.app.viewer, 5)


async def test_a_click_on_a_plot_leads_to_the_step_under_it(session, words):
    async with viewing(session, words[0], size=LARGE) as pilot:
        await press(pilot, "O")
        area = pilot.app.screen.query("Plot")[2].query_one("#plot").region
        await pilot.click(offset=(area.x + area.width // 2, area.y + 2))
        await pilot.pause()
        position = pilot.app.viewer.position
        assert pilot.app.screen is pilot.app.viewer and abs(position.step - position.last_step / 2) <= 2


@pytest.mark.parametrize(
    ("question", "step", "request_id"),
    [
        ("w503 w504", 1, "a"),
        ("find w301", 4, "hangs up"),
        ("slowest 1", 4, "b"),
        ("at 2026-03-01T12:00:35.5Z", 36, "b"),
    ],
)
async def test_the_search_takes_text_a_time_or_the_slowest(session, words, question, step, request_id):
    async with viewing(session, words[0], tokenizer=words[1]) as pilot:
        await press(pilot, "/", [question], "enter")
        assert (pilot.app.viewer.position.step, pilot.app.viewer.position.life) == (step, (request_id, 0))


async def test_the_search_takes_a_time_before_the_first_event_if_a_request_had_arrived(session, words, tmp_path):
    def earlier(submit):
        return submit._replace(fields={**submit.fields, "arrival_time": NOON - 5})

    altered(words[0], tmp_path / "run", lambda it: isinstance(it.event, ev.Submit), earlier)
    time = "2026-03-01T11:59:57Z"
    assert [it.id for it in vllm_trace.find_requests(vllm_trace.open_trace(tmp_path / "run"), at=time).requests] == [
        "a"
    ]
    async with viewing(session, tmp_path / "run") as pilot:
        await press(pilot, "/", [f"at {time}"], "enter")
        assert (pilot.app.viewer.position.step, pilot.app.viewer.position.life) == (1, ("a", 0))


def test_each_of_two_inputs_is_opened_once(words, monkeypatch):
    opened, original = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda *args: opened.append(args[1]) or original(*args))
    with pytest.raises(vllm_trace.InputError, match="needs a terminal"):
        view.main([str(words[0]), "example:42492", "--no-replay"], standalone_mode=False)
    assert [it.name for it in opened] == ["run", "42492.zip"]


def test_the_overview_is_kept_until_the_trace_changes(words, tmp_path, monkeypatch):
    def overview():
        with contextlib.closing(Journal(Subject(str(tmp_path / "run")), replays=False)) as journal:
            return Activity(journal).stats(20, [3]), journal.folder / "overview.json"

    monkeypatch.setenv("VLLMTRACE_CACHE", str(tmp_path / "cache"))
    shutil.copytree(words[0], tmp_path / "run")
    first, file = overview()
    with monkeypatch.context() as patched:
        patched.delattr(Trace, "columns")
        assert overview()[0] == first
    file.write_text("[1")
    assert overview()[0] == first
    max((tmp_path / "run/engine-0").glob("*.arrow")).unlink()
    assert overview()[0].seconds != first.seconds


def test_the_command_opens_on_the_overview(words):
    with Terminal([TRACE, "view", words[0], "--overview", "--no-replay"]) as terminal:
        terminal.wait_for("4 requests · latency", 60)


async def test_a_step_has_its_time_and_a_request_its_text_which_stays_text(session, words):
    async with viewing(session, words[0], size=LARGE, tokenizer=words[1]) as pilot:
        await press(pilot, "/", ["slowest 1"], "enter")
        await until(pilot, ":00:03.000")
        await press(pilot, "i")
        assert "answered \\x1b[2J[red] Été" in words_on(pilot) and "ended by max_tokens" in words_on(pilot)
