"""Drive the viewer with Textual's pilot, on journals that real replays have filled."""

import contextlib

from vllm_trace.replayer.journal.filling import filled
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.tui.activity.access import Activity
from vllm_trace.tui.app import TraceApp
from vllm_trace.tui.position import Position

SMALL, LARGE = (80, 24), (200, 50)


def with_its_fix(bug):
    return Subject(f"example:{bug}"), Subject(f"example:{bug}", patches=(f"example:{bug}-fix",))


@contextlib.asynccontextmanager
async def viewing(session, *subjects, size=SMALL, tokenizer=None):
    with contextlib.ExitStack() as stack:
        subjects = [it if isinstance(it, Subject) else Subject(str(it)) for it in subjects]
        journals = [stack.enter_context(filled(it, session.fill)) for it in subjects]
        async with TraceApp(Position(journals), activity=Activity(journals[0], tokenizer)).run_test(size=size) as pilot:
            await pilot.pause()
            yield pilot


async def press(pilot, *keys):
    """A key is as Textual names it. Text to type comes in a list."""
    for key in keys:
        await pilot.press(*(key[0] if isinstance(key, list) else [key]))
        await pilot.app.workers.wait_for_complete()
        await pilot.pause()


def screen_of(pilot):
    return "".join(f"{strip.text.rstrip()}\n" for strip in pilot.app.screen._compositor.render_strips())


def words_on(pilot):
    """Whatever the wrapping."""
    return " ".join(screen_of(pilot).split())


async def until(pilot, words):
    while words not in words_on(pilot):
        await pilot.pause(0.1)
