"""What a failure is, and when two failures are the same. Replay, bisection, shrinking and fuzzing all ask here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_trace.traces.raised import Raised


class Rule(NamedTuple):
    """Something that must always hold, as a sentence. A rule of the kind `warning` fails no run."""

    kind: str
    words: str
    form: str = ""

    def broken_as(self, form: str) -> "Rule":
        """For a rule that can break in ways which are different bugs. The form is a few words, with no numbers."""
        return self._replace(form=form)


VALID_IDS = Rule("content", "The model gets a valid token id at every position that it computes")
INVALID_ID = re.compile("device-side assert|index out of range in self")
"""How torch crashes when that rule is broken, on a GPU and on a CPU. A replay has no embedding, and does not crash."""
DEVICE_ASSERT = ("device-side assert", None)


@dataclass(frozen=True)
class Finding:
    """A broken check, or a warning."""

    kind: str
    rule: str
    step: int
    request: str | None
    message: str
    others: tuple[str, ...] = ()
    """Other requests that had a part in it."""
    form: str = ""
    """Which way the rule was broken, if there are several: a count that is too high is not one that is negative."""
    engine: str | None = None
    """Where there are several, the one that it is about. `step` is that engine's."""

    @classmethod
    def warning(cls, rule: str, message: str, step: int = 0, request: str | None = None) -> "Finding":
        return cls("warning", rule, step, request, message)


Failure = Raised | Finding


@dataclass(frozen=True)
class Signature:
    """Two failures are the same when their signatures are equal. Steps, ids, line numbers and messages don't count."""

    exception: tuple[str, str | None] | None = None
    """The type of the exception, and the function that raised it."""
    rule: str | None = None
    """The first rule that broke."""
    form: str = ""

    @classmethod
    def of(cls, failure: Failure | None, findings: Sequence[Finding] = (), *, on_a_gpu: bool = False) -> "Signature":
        """With `on_a_gpu`, an invalid token id counts as the crash that it is there. Shrinking then has to keep it."""
        exception: tuple[str, str | None] | None = None
        if isinstance(failure, Raised):
            exception = (failure.type, failure.function)
        elif on_a_gpu and any(it.rule == VALID_IDS.words for it in findings):
            exception = DEVICE_ASSERT
        return cls(exception, findings[0].rule, findings[0].form) if findings else cls(exception)

    @property
    def cause(self) -> "Signature":
        """Without the crash that follows a broken rule, which depends on the timing and on what is replayed."""
        return replace(self, exception=None) if self.rule else self

    def reproduces(self, recorded: "Signature") -> bool:
        """The same, for a recording, which may have ended before the crash that its broken rule leads to."""
        return recorded in (self, replace(self, exception=None))
