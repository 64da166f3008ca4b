"""The line at the top of the screen, and the banner that says what matters in this step."""

from rich.text import Text

from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.tui.finding_text import headline, status_of
from vllm_trace.tui.position import Position
from vllm_trace.tui.text import fitted, joined, shortened, text


def top_line(position: Position, width: int) -> Text:
    where = text(
        f"  step {position.step:,} of {position.last_step:,}" if position.last_step else "  no step yet", "bold"
    )
    if position.anchor and position.main.is_recording and position.step == position.last_step:
        where.append(" ● live", "bold red")
    room = max((width - where.cell_len) // len(position.journals), 1)
    runs = zip(position.journals, ("A ", "B ") if position.compares else [""], strict=True)
    return joined(*(fitted(_run(journal, letter, room, position.main), room) for journal, letter in runs), where)


def _run(journal: Journal, letter: str, room: int, main: Journal) -> Text:
    subject, status = journal.subject, status_of(journal)
    name = subject.title
    if journal is not main and subject.source == main.subject.source:
        name = name.removeprefix(subject.source).strip() or name
    release = f"  vLLM {journal.trace.vllm}" if journal.trace and not subject.vllm and room > 60 else ""
    name = shortened(name, max(room - len(letter) - len(release) - status.cell_len - 3, 6))
    return joined((letter, "bold cyan"), (name, "bold"), (release, "dim"), "  ", status)


def _why_no_difference(journals: list[Journal]) -> str:
    if not all(it.is_whole and it.result and it.result.outcome != "unknown" for it in journals):
        return "The runs have not parted so far."
    if not all(it.has_state(it.first_step) for it in journals):
        return "The runs put out the same. Their states were not compared before the checkpoint that a replay began at."
    return "The runs never part."


def banner(position: Position) -> Text:
    sides = zip(position.sides(), "AB", strict=False)
    here = [(run, it) for (journal, step), run in sides for it in journal.failures if it.step == step]
    parting = "≠ The runs part here. " * (position.difference == position.step)
    if here:
        run, failure = next((it for it in here if position.life and it[1].request == position.life[0]), here[0])
        more = f" And {len(here) - 1} more;" * (len(here) > 1)
        whose = f"In {run}: " * position.compares
        return joined((parting, "bold red"), whose, headline(failure), (f".{more} 4 tells how it came about.", "dim"))
    if position.compares and position.difference is None:
        return text(_why_no_difference(position.journals), "dim")
    if position.compares:
        return (
            text(parting, "bold red") if parting else text(f"The runs part at step {position.difference:,}: x", "dim")
        )
    for key, way, word in (("f", 1, "next"), ("F", -1, "last")):
        if place := position.next_failure(way):
            return text(
                f"Nothing is wrong in this step. {key} goes to the {word} finding, in step {place[0]:,}.", "dim"
            )
    result = position.main.result
    return text(result.reason if result else "No finding so far.", "dim")
