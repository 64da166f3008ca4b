"""The settings of a recording. They reach the server and its helper processes in VLLMTRACE_* variables."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

DIRECTORY, KEEP, REDACT, FOLLOW, BUFFER = (f"VLLMTRACE_{it}" for it in ("DIR", "KEEP", "REDACT", "FOLLOW", "BUFFER"))
PACKER = "VLLMTRACE_PACKER"
"""Set by `trace record`, whose own Python has pyarrow: JSON of that Python and its module path."""
CARRIED = (KEEP, REDACT, FOLLOW, BUFFER, PACKER)
CREATOR = "VLLMTRACE_CREATOR"
"""Set for a Ray actor: the host and the id of the process that asked for it, with a space between."""
DEFAULT_KEEP, UNLIMITED = 2 * 10**9, 2**62
_DEFAULT_BUFFER, _SMALLEST_BUFFER = 64 * 2**20, 2**18
_T = TypeVar("_T")


class Settings(NamedTuple):
    keep: int | None
    """None leaves the choice to the packer, which knows the disk."""
    redact: bool
    follow: bool
    buffer: int


def parse_size(text: str) -> int:
    """The bytes in a size such as 500MB. Raises ValueError with a message for the user."""
    if text.strip().lower() == "all":
        return UNLIMITED
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if size < 1:
        raise ValueError(f"{text!r} is no size. Write it like 500MB, 2GB or 1.5GiB, or `all` for no limit")
    return min(int(size), UNLIMITED)


def format_size(size: float) -> str:
    """Rounded up, and in a form that `parse_size` takes."""
    unit, name = next((it for it in ((10**9, "GB"), (10**6, "MB")) if size >= it[0]), (10**3, "kB"))
    return f"{-(-size * 10 // unit) / 10:g}{name}"


def _parse_switch(text: str) -> bool:
    if (word := text.strip().lower()) not in ("0", "1", "false", "true", "no", "yes", "off", "on"):
        raise ValueError(f"{text!r} is neither 1 nor 0")
    return word in ("1", "true", "yes", "on")


def read_settings(complain: Callable[[str], None]) -> Settings:
    """Read the environment. A typo must not stop a server, so it is passed to `complain` and gets the safe value."""

    def read(name: str, parse: Callable[[str], _T], unset: _T, safe: _T) -> _T:
        try:
            return parse(os.environ[name]) if os.environ.get(name) else unset
        except ValueError as error:
            complain(f"{name}: {error}.")
            return safe

    return Settings(
        read(KEEP, parse_size, None, None),
        read(REDACT, _parse_switch, False, True),
        read(FOLLOW, _parse_switch, True, True),
        min(max(read(BUFFER, parse_size, _DEFAULT_BUFFER, _DEFAULT_BUFFER), _SMALLEST_BUFFER), 2**32),
    )
