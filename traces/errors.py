"""The errors that users see. Each message gives the fact, the cause and the next step."""


class TraceError(Exception):
    """Base of the errors that the command line prints without a traceback."""

    exit_code = 2


class InputError(TraceError):
    """Bad usage or unreadable input: a wrong path, a damaged trace, a typo, an unknown release."""


class CannotJudge(TraceError):
    """The input is fine but can't be run: no engine, a patch that doesn't apply, foreign code."""

    exit_code = 125


class UnknownSetting(InputError):
    """A typo on a scenario's own release. On another, something that it lacks."""
