"""Turn what a user typed as INPUT into a trace or a scenario."""

import os
import zipfile
from pathlib import Path

from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.reader import read_scenario, unknown_word
from vllm_trace.traces.scenario.schema import Scenario

EXAMPLE = "example:"
EXAMPLES = Path(__file__).parent / "examples"


def example_names(*suffixes: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(EXAMPLES.iterdir()) if path.suffix in suffixes}


def locate(name: str | os.PathLike[str], *suffixes: str) -> Path:
    """The path itself, or for `example:NAME` the bundled file with one of these suffixes."""
    text = os.fspath(name)
    if not text.startswith(EXAMPLE):
        return Path(text).expanduser()
    examples = {f"{EXAMPLE}{stem}": path for stem, path in example_names(*suffixes).items()}
    if text not in examples:
        raise unknown_word("`trace examples` lists the bundled files", "example", text, examples)
    return examples[text]


def locate_code(name: str | os.PathLike[str]) -> Path:
    if not Path(name).is_file():
        raise InputError(f"--code {name} does not exist. Give a Python file.")
    return Path(name).absolute()


def _is_scenario(path: Path) -> bool:
    if not path.is_file() or path.suffix in (".zip", ".arrow", ".spool", ".json"):
        return path.suffix == ".toml" and not path.is_dir()
    return not zipfile.is_zipfile(path)


def open_input(name: str | os.PathLike[str], stream: str | None = None) -> Trace | Scenario:
    path = locate(name, ".zip", ".toml")
    return read_scenario(path) if _is_scenario(path) else Trace(path, stream)


def open_trace(name: str | os.PathLike[str], stream: str | None = None) -> Trace:
    """Open a trace: a folder, a .zip of one, or `example:NAME`."""
    path = locate(name, ".zip", ".toml")
    if path.suffix == ".toml" and path.is_file():
        raise InputError(f"{name} is a scenario, not a trace. Record it with: trace replay {name} -o TRACE")
    return Trace(path, stream)


def describe_examples() -> list[tuple[str, str, str, str]]:
    """Name, kind, release and title. A patch's title is its first line."""
    rows = []
    for stem, path in sorted(example_names(".zip", ".toml", ".patch").items()):
        if path.suffix == ".patch":
            about = ("patch", "", path.read_text().partition("\n")[0])
        elif isinstance(opened := open_input(path), Trace):
            about = ("trace", opened.vllm, opened.header.get("title", ""))
        else:
            about = ("scenario", opened.vllm or "", opened.title)
        rows.append((f"{EXAMPLE}{stem}", *about))
    return rows
