"""Every key of the viewer, and the mouse."""

import random

import pytest

from tests.support import in_matrix, scenario
from tests.support.viewing import LARGE, SMALL, press, screen_of, viewing, with_its_fix, words_on
from vllm_trace.tui.keys import KEYS

# `b` is served from step 1 to 3, `a` to 200, and `c` from 101 to 104. `a` takes a new block every 16 steps.
LONG = """
{do="submit", id="a", prompt="100-107", max_tokens=200}, {do="submit", id="b", prompt="200-203", max_tokens=3},
{do="step", times=100}, {do="submit", id="c", prompt="300-303", max_tokens=4},
"""
AT_2, AT_50 = ([":", [step], "enter"] for step in ("2", "50"))
ON_BLOCKS = [*AT_50, *["down"] * 5]
FILTERED = ["g", "&", ["num_output_tokens == 2"], "enter"]
BUG, BOTH = ["example:42760"], with_its_fix("43226")

# For each action: the runs (None is LONG), the keys before it, and what it must change.
EFFECTS = {
    "step(1)": (None, AT_50, {"step": 51}),
    "step(-1)": (None, AT_50, {"step": 49}),
    "leap(1)": (None, AT_50, {"step": 66}),
    "leap(-1)": (None, AT_50, {"step": 34}),
    "first": (None, [], {"step": 1}),
    "last": (None, AT_50, {"step": 201}),
    "go_to": (None, [], {"prompt": "Go to step:"}),
    "move(1)": (None, AT_50, {"field": "num_computed_tokens"}),
    "move(-1)": (None, [*AT_2, "1", "J"], {"request": "a"}),
    "page(1)": (BUG, ["4"], {"top": 12}),
    "page(-1)": (BUG, ["4", "j", "j"], {"top": 0}),
    "request(1)": (None, AT_2, {"request": "b"}),
    "request(-1)": (None, [*AT_2, "J"], {"request": "a"}),
    "finding(1)": (BUG, [], {"step": 5}),
    "finding(-1)": (BUG, ["G"], {"step": 7}),
    "change(1)": (None, ["/", ["c"], "enter", "g"], {"step": 101}),
    "change(-1)": (None, [*AT_2, "J", "G"], {"step": 4}),
    "field_change(1)": (None, ON_BLOCKS, {"step": 58}),
    "field_change(-1)": (None, ON_BLOCKS, {"step": 42}),
    "history": (None, AT_50, {"screen": "Choices"}),
    "block": (None, [], {"prompt": "Who held KV block:"}),
    "search": (None, [], {"prompt": "Request:"}),
    "filter": (None, [], {"prompt": "Condition:"}),
    "match(1)": (None, [*FILTERED, "n"], {"step": 102, "request": "c"}),
    "match(-1)": (None, [*FILTERED, "n", "n"], {"step": 2, "request": "b"}),
    "clear": (None, FILTERED, {"filter": None}),
    "pane(0)": (None, [], {"focus": "Timeline"}),
    "pane(1)": (None, [], {"focus": "StepPane", "shown": ["Timeline", "StepPane"]}),
    "pane(2)": (None, ["4"], {"focus": "RequestPane", "shown": ["Timeline", "RequestPane"]}),
    "pane(3)": (None, [], {"focus": "FindingsPane", "shown": ["Timeline", "FindingsPane"]}),
    "next_pane(1)": (None, [], {"focus": "FindingsPane"}),
    "next_pane(-1)": (None, [], {"focus": "StepPane"}),
    "enlarge": (None, [], {"shown": ["RequestPane"]}),
    "zoom(-1)": (None, [], {"steps in sight": 33}),
    "zoom(1)": (None, [], {"steps in sight": 132}),
    "zoom(None)": (None, [], {"steps in sight": 264}),
    "all_rows": (None, [], {"all rows": True, "focus": "StepPane"}),
    "toggle_dark": (None, [], {"theme": "textual-light"}),
    "difference": (BOTH, ["G"], {"step": 2}),
    "shift(1)": (BOTH, [], {"shift": 1}),
    "shift(-1)": (BOTH, [], {"shift": -1}),
    "align": (BOTH, ["J", ">", ">"], {"shift": 0}),
    "debug(1)": (BOTH, [], {"ended with": 1}),
    "debug(0)": (BOTH, [], {"ended with": 0}),
    "info": (None, [], {"screen": "Facts"}),
    "overview": (None, [], {"screen": "Overview"}),
    "help": (None, [], {"screen": "Help"}),
    "quit": (None, [], {"ended with": None}),
}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return scenario(tmp_path_factory.mktemp("long"), "0.17.1", LONG)


def facts(app):
    viewer = app.viewer
    position = viewer.position
    if app.return_code is not None:
        return {"ended with": app.return_value}
    return {
        "step": position.step,
        "request": position.life[0],
        "field": position.field,
        "shift": position.shift,
        "filter": position.filter,
        "prompt": viewer.prompt and viewer.prompt.question,
        "screen": type(app.screen).__name__,
        "focus": type(viewer.focused).__name__,
        "top": viewer.focused.top,
        "shown": [type(pane).__name__ for pane in viewer.panes if pane.display],
        "steps in sight": len(viewer.timeline.scale.steps),
        "all rows": viewer.step_pane.shows_all,
        "theme": app.theme,
    }


OF_ONE_ENGINE = [it for it in KEYS if it.action not in ("other_engine", "ranks")]
"""test_two_engines.py and test_ranks.py press the others."""


@pytest.mark.parametrize(("key", "action"), [(key, it.action) for it in OF_ONE_ENGINE for key in it.keys.split(",")])
async def test_a_key_has_its_effect(session, long, key, action):
    subjects, before, effect = EFFECTS[action]
    async with viewing(session, *(subjects or [long])) as pilot:
        await press(pilot, *before)
        assert not facts(pilot.app).items() >= effect.items()
        await (pilot.press(key) if "ended with" in effect else press(pilot, key))
        now = facts(pilot.app)
        assert {name: now[name] for name in effect} == effect


async def test_the_history_of_a_field_leads_to_each_change(session, long):
    async with viewing(session, long) as pilot:
        await press(pilot, *ON_BLOCKS, "enter")
        assert "step 10 scheduler [1] → [1, 3]" in words_on(pilot)
        await press(pilot, "k", "k", "j", "enter")
        assert facts(pilot.app).items() >= {"step": 26, "screen": "Viewer"}.items()


async def test_a_block_names_each_holder_and_leads_there(session, tmp_path):
    script = '{do="submit", id="a", prompt="100-107", max_tokens=2}, {do="drain"}, {do="submit", id="b", prompt="5-44"}'
    source = scenario(tmp_path, "0.17.1", script, "[engine]\nnum_gpu_blocks_override = 5\nmax_model_len = 64")
    async with viewing(session, source) as pilot:
        await press(pilot, "b", ["1"], "enter")
        assert "a takes it, and lets go in step 2" in words_on(pilot)
        assert "b takes it, and lets go in step 19" in words_on(pilot)
        await press(pilot, "up", "enter")
        assert facts(pilot.app).items() >= {"step": 1, "request": "a"}.items()


async def test_the_filter_finds_the_request_and_the_step_and_hides_the_other_lanes(session):
    async with viewing(session, "example:42492") as pilot:
        await press(pilot, "g", "K", "&", ["num_output_placeholders < 0"], "enter")
        position = pilot.app.viewer.position
        assert (position.step, position.life, position.field) == (2, ("a", 1), "num_output_placeholders")
        assert [lane.life for lane in pilot.app.viewer.timeline.shown] == [("a", 1)]


@pytest.mark.parametrize(
    ("key", "answer", "advice"),
    [
        (":", "999", "The steps go from 1 to 201."),
        (":", "x", "'x' is no step."),
        ("b", "63", "No request has held block 63."),
        ("/", "[b]old", "No id holds '[b]old'."),
        ("&", "num_token > 1", "Did you mean num_tokens?"),
        ("&", "status ==", "is no condition"),
        ("&", "__import__('os')", "can't be part of a condition"),
    ],
)
async def test_a_wrong_answer_is_asked_again(session, long, key, answer, advice):
    async with viewing(session, long) as pilot:
        await press(pilot, key, [answer], "enter")
        assert advice in words_on(pilot)
        await press(pilot, "escape")
        assert facts(pilot.app).items() >= {"prompt": None, "step": 201}.items()


async def test_an_answer_can_be_corrected(session, long):
    async with viewing(session, long) as pilot:
        await press(pilot, ":", ["77"], "ctrl+u", ["129"], "backspace", "enter")
        assert facts(pilot.app).items() >= {"prompt": None, "step": 12}.items()


async def test_the_palette_runs_what_the_keys_do(session, long):
    async with viewing(session, long) as pilot:
        await press(pilot, "ctrl+p", ["First step"], "enter")
        assert facts(pilot.app).items() >= {"screen": "Viewer", "step": 1}.items()


async def test_the_mouse_selects_a_step_a_request_and_a_field(session, long):
    async with viewing(session, long, size=LARGE) as pilot:
        await press(pilot, "g")
        lines = screen_of(pilot).splitlines()
        row = next(number for number, line in enumerate(lines) if line.startswith("   c "))
        await pilot.click(offset=(lines[row].index("+") + 2, row))
        await pilot.pause()
        assert facts(pilot.app).items() >= {"step": 103, "request": "c", "focus": "Timeline"}.items()
        await pilot.double_click("RequestPane", offset=(8, 3))
        await pilot.pause()
        assert facts(pilot.app).items() >= {"field": "num_computed_tokens", "screen": "Choices"}.items()


@pytest.mark.parametrize("size", [(24, 8), in_matrix(SMALL), LARGE])
async def test_random_keys_break_nothing(session, long, size):
    dice = random.Random(size[0])
    keys = [it.keys.split(",")[0] for it in KEYS if not it.action.startswith(("quit", "debug"))]
    async with viewing(session, long, "example:42760", size=size) as pilot:
        for key in dice.choices(keys, k=40):
            await press(pilot, key)
            if pilot.app.viewer.prompt:
                await press(pilot, [dice.choice(["1", "a", "num_tokens>9"])], "enter")
            if pilot.app.viewer.prompt or pilot.app.screen is not pilot.app.viewer:
                await press(pilot, "escape")
            assert "can't be shown" not in words_on(pilot)
            assert 1 <= pilot.app.viewer.position.step <= pilot.app.viewer.position.last_step
