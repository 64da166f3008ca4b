"""The viewer's status lines: the top line, and the banner with this step's findings or a question to the user."""

from collections.abc import Callable
from dataclasses import dataclass

from rich.text import Text

from vllm_trace.replayer.journal.reading import Journal
from vllm_trace.traces.errors import InputError
from vllm_trace.tui.finding_text import headline, status_of
from vllm_trace.tui.position import Position
from vllm_trace.tui.text import fitted, joined, shortened, text


def top_line(position: Position, width: int, time: str) -> Text:
    steps = f"  step {position.step:,} of {position.last_step:,}" if position.last_step else "  no step yet"
    where = joined((steps, "bold"), (f"  {time}" if time else "", "dim"))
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
    parting = "≠ The runs part here. " if position.difference == position.step else ""
    if here:
        run, failure = next((it for it in here if position.life and it[1].request == position.life[0]), here[0])
        more = f" And {len(here) - 1} more;" if len(here) > 1 else ""
        whose = f"In {run}: " if position.compares else ""
        return joined((parting, "bold red"), whose, headline(failure), (f".{more} 4 tells how it came about.", "dim"))
    if position.compares and position.difference is None:
        return text(_why_no_difference(position.journals), "dim")
    if position.compares:
        return text(parting or f"The runs part at step {position.difference:,}: x", "bold red" if parting else "dim")
    for key, way, word in (("f", 1, "next"), ("F", -1, "last")):
        if place := position.next_failure(way):
            hint = f"{key} goes to the {word} finding, in step {place[0]:,}."
            return text(f"Nothing is wrong in this step. {hint}", "dim")
    result = position.main.result
    return text(result.reason if result else "No finding so far.", "dim")


@dataclass
class Prompt:
    """A question in the banner, as in `less`. A dialog would cost two repaints, and lose what is typed ahead."""

    question: str
    advice: str
    answered: Callable[[str], None]
    """Takes the answer. It raises `InputError` to ask again."""
    typed: str = ""
    is_a_suggestion: bool = True
    """Whether `typed` is only a suggestion, which the first key replaces."""
    error: str = ""

    def insert(self, characters: str) -> None:
        self.typed = ("" if self.is_a_suggestion else self.typed) + "".join(characters.splitlines())
        self.is_a_suggestion, self.error = False, ""

    def take(self, key: str, character: str | None) -> bool:
        """Handle a key. Returns whether the question is over."""
        if key == "enter" and self.typed.strip():
            try:
                self.answered(self.typed.strip())
            except InputError as error:
                self.error = str(error)
                return False
        elif key in ("backspace", "ctrl+u", "right", "end"):
            self.typed, self.is_a_suggestion = {"backspace": self.typed[:-1], "ctrl+u": ""}.get(key, self.typed), False
        elif character is not None and character.isprintable():
            self.insert(character)
        return key in ("enter", "escape")

    def lines(self, width: int) -> Text:
        typed = self.typed[-max(width - len(self.question) - 2, 1) :]
        style = "underline" if self.is_a_suggestion else ""
        first = joined((self.question, "bold"), " ", (typed, style), (" ", "reverse"))
        return Text("\n").join([first, text(self.error, "bold red") if self.error else text(self.advice, "dim")])
