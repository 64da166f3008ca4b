"""`trace view`: open one run, or two side by side, in the terminal viewer."""

import contextlib
import functools
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from vllm_trace.cli.commands import options
from vllm_trace.traces.errors import InputError

if TYPE_CHECKING:
    from vllm_trace.traces.activity.tokenizer import Tokenizer
    from vllm_trace.traces.format.reader import Trace
    from vllm_trace.traces.hand_overs import HandOver


@click.command()
@click.argument("source", metavar="TRACE")
@click.argument("other", required=False)
@click.option("--vllm", metavar="ENGINE", help="Compare with a run on this release, checkout or revision.")
@click.option("--patch", "patches", multiple=True, metavar="FILE", help="Compare with a run under this diff.")
@click.option("--step", type=click.IntRange(1), metavar="N", help="Open here. [default: the first bad step]")
@click.option("--overview", is_flag=True, help="Open on the plots of the run over time.")
@options.tokenizer
@options.worker
@click.option("--no-replay", is_flag=True, help="Show what was recorded or is cached, and fetch no engine.")
@options.stream
@options.code
def view(source: str, other: str | None, vllm: str | None, step: int | None, no_replay: bool, **given: Any) -> int:
    """Step through a trace or a scenario, and see what changed in each request. Two runs stand side by side.

    Of a prefiller's recording and its decoder's one is shown at a time, and `o` follows a request to the other.

    \b
      trace view example:42492
      trace view example:42492 --patch example:42492-fix
    """
    os.environ.setdefault("TEXTUAL_FPS", "240")  # read on import; a move waits for the next frame
    from vllm_trace.replayer.journal.reading import Journal
    from vllm_trace.replayer.journal.subject import Subject
    from vllm_trace.tui.activity.access import Activity
    from vllm_trace.tui.position import Position

    patches, overview, tokenizer = given.pop("patches"), given.pop("overview"), given.pop("tokenizer")
    subjects = [Subject(source, **given, follows=True)]
    if other or vllm or patches:
        subjects.append(replace(subjects[0], source=other or source, vllm=vllm, patches=patches))
    with contextlib.ExitStack() as stack:

        def opened(subject: Subject) -> Journal:
            return stack.enter_context(contextlib.closing(Journal(subject, replays=not no_replay)))

        journals = list(map(opened, subjects))
        if no_replay and any(journal.trace is None for journal in journals):
            raise click.UsageError("--no-replay doesn't go with a scenario, --patch or --vllm, which have to be run.")
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InputError(f"`trace view` needs a terminal. `trace show {source} --step N` prints a step as text.")
        recordings = (it.trace if it.trace and it.folder not in it.trace.path.parents else None for it in journals)
        streams, found = _joined(*recordings) if other and not given["stream"] else ({}, [])
        for index, stream in streams.items():
            journals[index] = opened(replace(subjects[index], stream=stream))
        activities = {it: Activity(it, _named(tokenizer, it.trace)) for it in journals}
        if overview:
            activities[journals[0]].read_ahead()
        from vllm_trace.cli.commands.debugger import debug  # only now, so that the trace is read meanwhile
        from vllm_trace.tui.app import TraceApp
        from vllm_trace.tui.screen import OTHER_ENGINE

        positions = [Position([it], step) for it in journals] if found else [Position(journals, step)]
        for it in found:
            positions[it.source.side].counterparts[it.source.id] = (
                it.target.id,
                it.target.load_started or it.target.submitted,
            )
            positions[it.target.side].counterparts[it.target.id] = (
                it.source.id,
                it.source.offered or it.source.submitted,
            )

        @functools.cache
        def fill() -> None:
            for journal in journals:
                journal.fill_in_the_background()

        while (
            side := TraceApp(positions[0], fill, activities[positions[0].main], overview=overview).show()
        ) is not None:
            overview = False
            if side == OTHER_ENGINE:
                positions.reverse()
                positions[0].follow(positions[1])
                continue
            journal, at = positions[0].sides()[side]
            if not debug(journal.subject, at):
                click.pause("Press a key to go back to the viewer.")
    return 0


def _named(tokenizer: str | None, trace: "Trace | None") -> "Tokenizer | None":
    if tokenizer is None or trace is None:
        return None
    from vllm_trace.traces.activity.tokenizer import tokenizer_for

    return tokenizer_for(trace, tokenizer)


def _joined(one: "Trace | None", two: "Trace | None") -> tuple[dict[int, str], list["HandOver"]]:
    """The hand-overs of two recordings. If they are in other streams than those that are open, also each side's."""
    if not (one and two and one.header.get("connector") and two.header.get("connector")):
        return {}, []
    from vllm_trace.traces.hand_overs import hand_overs, open_both

    traces = open_both(one, two)
    found = hand_overs(*traces)
    pairs = enumerate(zip((one, two), traces, strict=True))
    return {side: it.stream for side, (given, it) in pairs if found and it.stream != given.stream}, found
