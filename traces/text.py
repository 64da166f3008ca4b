"""Read the text files that users write, create new ones safely, and make strings from traces safe to print."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.limits import TEXT_BYTES

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with all control characters escaped, so that a terminal obeys nothing in it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def read_log_text(name: str) -> str:
    """A file, or `-` for the standard input. Logs hold stray bytes, which do no harm."""
    return read_text(Path("/dev/stdin" if name == "-" else name).expanduser(), "log", errors="replace")


def read_text(path: Path, what: str, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte-order mark as PowerShell's `>` writes it; any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(TEXT_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"the {what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"the {what} {path} can't be read: {error.strerror}.") from error
    if len(data) > TEXT_BYTES:
        raise InputError(f"the {what} {path} is larger than the limit of {TEXT_BYTES >> 20} MiB. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the {what} is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise InputError(f"the {what} {path} is empty.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Copied from a bug report with its code fence. The first line stays, so that line numbers hold.
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def require_new(path: Path) -> None:
    """Refuse an output path that is taken or has no folder, before any work is done for it."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and is not overwritten. Choose another -o.")
    if not path.absolute().parent.is_dir():
        raise InputError(f"{path} can't be created: there is no folder {path.parent}. Choose another -o.")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[str]]:
    """Yield a file that appears whole or not at all, and is private to its owner, as a trace is."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}. Choose another -o.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def replace_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(text)
