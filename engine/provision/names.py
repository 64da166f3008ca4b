"""What `--vllm` can name: a release, a checkout, a commit of one, or a range of releases or commits."""

from dataclasses import dataclass
from pathlib import Path

from vllm_trace.engine.provision import git
from vllm_trace.engine.provision.releases import parse_release, releases_between
from vllm_trace.traces.errors import InputError

_TO = ".."


@dataclass(frozen=True)
class Checkout:
    path: Path
    commit: str | None = None
    """A full hash. Without one, the files as they are now."""

    def __str__(self) -> str:
        return self.commit or str(self.path)


EngineName = str | Checkout
"""A string is a release's number."""


def is_range(text: str) -> bool:
    folder, rest = _split(text)
    return _TO in (text if folder is None else rest)


def parse_engine(text: str) -> EngineName:
    if is_range(text):
        raise InputError(f"{text} is a range, and one engine is needed here. Name one of its members.")
    folder, revision = _split(text)
    if folder is None:
        return parse_release(text)
    return Checkout(folder, git.commit_of(folder, revision)) if revision else Checkout(folder)


def parse_range(text: str) -> list[EngineName]:
    """The releases or commits of FIRST..LAST, oldest first and with both ends."""
    folder, rest = _split(text)
    first, _, last = (text if folder is None else rest).partition(_TO)
    if not first or not last or last.startswith("."):
        raise InputError(f"{text} is no range. Give both ends, as in 0.21.0..latest or ~/vllm@v0.21.0..main.")
    if folder is None:
        return list(releases_between(parse_release(first), parse_release(last)))
    ends = git.commit_of(folder, first), git.commit_of(folder, last)
    return [Checkout(folder, commit) for commit in git.commits_between(folder, *ends)]


def parse_releases(text: str) -> list[str]:
    names = parse_range(text) if is_range(text) else [parse_engine(text)]
    if any(isinstance(name, Checkout) for name in names):
        raise InputError(f"{text} is a checkout, which is read where it lies. Give a release, such as `latest`.")
    return list(map(str, names))


def spelling_of(name: EngineName) -> str:
    """What `parse_engine` reads as this engine, in any working folder."""
    if isinstance(name, str):
        return name
    return f"{name.path}@{name.commit}" if name.commit else str(name.path)


def title_of(name: EngineName) -> str:
    """A commit's subject line. Other names say enough by themselves."""
    return git.subject(name.path, name.commit) if isinstance(name, Checkout) and name.commit else ""


def _split(text: str) -> tuple[Path | None, str]:
    """The checkout, if the text names one, and what follows its `@`. Paths and revisions may both hold an `@`."""
    if not any(mark in text for mark in "/@~") and (text[:1].isdigit() or text.startswith(("latest", "v0", "v1"))):
        return None, ""
    cuts = [len(text), *(place for place, char in enumerate(text) if char == "@")]
    for cut in cuts:
        if text[:cut] and (folder := Path(text[:cut]).expanduser()).is_dir():
            if not (folder / "vllm/__init__.py").is_file() and not (text[cut:] and git.is_repository(folder)):
                raise InputError(f"{folder} is no vLLM checkout: it has no vllm/__init__.py. Give its top folder.")
            return folder.resolve(), text[cut + 1 :]
    if any(mark in text for mark in "/@~"):
        raise InputError(f"--vllm {text}: there is no folder {text.partition('@')[0]!r}. Give a vLLM checkout.")
    return None, ""
