"""A question in the banner, as in `less`.

A dialog would cost two full repaints, which is more than a jump may take, and would lose what is typed ahead.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rich.text import Text

from vllm_trace.traces.errors import InputError
from vllm_trace.tui.text import joined, text


@dataclass
class Prompt:
    question: str
    advice: str
    answered: Callable[[str], None]
    """It raises `InputError` to ask again."""
    typed: str = ""
    is_a_suggestion: bool = True
    """What is typed first takes its place."""
    error: str = ""

    def insert(self, characters: str) -> None:
        self.typed = self.typed * (not self.is_a_suggestion) + "".join(characters.splitlines())
        self.is_a_suggestion, self.error = False, ""

    def take(self, key: str, character: str | None) -> bool:
        """Returns whether the question is over."""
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
        first = joined((self.question, "bold"), " ", (typed, "underline" * self.is_a_suggestion), (" ", "reverse"))
        return Text("\n").join([first, text(self.error, "bold red") if self.error else text(self.advice, "dim")])
