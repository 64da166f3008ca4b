"""The errors that users see, and the reasons why a run may have no result.

Each message gives the fact, the cause and the next step.
"""

import enum
from dataclasses import dataclass


class Cause(enum.Enum):
    """Whose fault an obstacle is."""

    UNSUPPORTED = "unsupported"
    """Nobody's: this vLLM, or the replayed worker, does not offer a feature that the input uses."""
    FAILED = "failed"
    """Ours, or unknown. This is the default, so that an unforeseen error can never pass for a harmless one."""


@dataclass(frozen=True)
class Obstacle:
    """Why a run could not start or go on. It says nothing about vLLM, so every verb reports it as `unknown`."""

    message: str
    cause: Cause = Cause.FAILED
    in_worker: bool = False
    """Only the model runner is affected. The engine core could be replayed without it."""

    @property
    def is_unsupported(self) -> bool:
        return self.cause is Cause.UNSUPPORTED

    @property
    def clause(self) -> str:
        """The message, for use inside a sentence."""
        return self.message.rstrip(".")


class TraceError(Exception):
    """Base of the errors that the command line prints without a traceback."""

    exit_code = 2
    cause = Cause.FAILED

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(str(self), self.cause)


class InputError(TraceError):
    """Bad usage or unreadable input: a wrong path, a damaged trace, a typo, an unknown release."""

    cause = Cause.UNSUPPORTED


class UnknownSetting(InputError):
    """An engine argument that this vLLM lacks. On a scenario's own release that is a typo."""


class CannotJudge(TraceError):
    """The input is fine but can't be run: no engine, a patch that doesn't apply, foreign code."""

    exit_code = 125


class Unsupported(CannotJudge):
    """This vLLM turns down the input's settings, or lacks something that a request uses."""

    cause = Cause.UNSUPPORTED


class NotInThisVllm(NotImplementedError):
    """While an engine is built: this vLLM does not have all of a feature or a connector."""
