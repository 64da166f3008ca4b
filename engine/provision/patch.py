"""Apply unified diffs to a release's source, in memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import unidiff

from vllm_trace.traces.errors import CannotJudge, InputError
from vllm_trace.traces.text import read_text

COMPILED = ("csrc", "rust", "cmake")


@dataclass(frozen=True)
class Patch:
    name: str
    files: Sequence[Any]


@dataclass
class Patched:
    texts: dict[str, str | None] = field(default_factory=dict)
    """The new text of each changed file of the package; None if it was deleted."""
    compiled: list[str] = field(default_factory=list)
    """Changed sources of vLLM's compiled parts, which no wheel holds."""


def text_in(source: Path, name: str) -> str | None:
    return (source / name).read_text("utf-8", "surrogateescape") if (source / name).is_file() else None


def read_patch(path: Path) -> Patch:
    text = read_text(path, "patch")
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # git diff --color
    try:
        files = unidiff.PatchSet(text if text.endswith("\n") else f"{text}\n")
    except unidiff.UnidiffParseError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not a valid unified diff ({cause}). Make it again with `git diff`.") from error
    if not any(len(file) or file.is_rename for file in files):
        raise InputError(f"{path} holds no unified diff. Make it with `git diff` in a vLLM checkout.")
    patch = Patch(str(path), files)
    names = [_repository_path(name, patch) for file in files for name in (file.source_file, file.target_file)]
    if not any(name.startswith(("vllm/", *COMPILED)) for name in names if name):
        raise InputError(f"{path} changes nothing under vllm/. Make it at the top of a vLLM checkout.")
    return patch


def apply_patches(patches: Sequence[Patch], source: Path, version: str) -> Patched:
    """The files as the patches leave them. Tests, docs and all else outside the `vllm` package are skipped."""
    patched = Patched()

    def current(name: str) -> str | None:
        return patched.texts[name] if name in patched.texts else text_in(source, name)

    for patch in patches:
        for file in patch.files:
            old, new = (_repository_path(name, patch) for name in (file.source_file, file.target_file))
            name = new or old or ""
            if name.startswith(COMPILED):
                patched.compiled.append(name)
            if not name.startswith("vllm/") or file.is_binary_file:
                continue
            renamed = old and new and "rename from" in str(file.patch_info or "")
            origin = old if old and renamed else name
            text = current(origin)
            failure = f"{patch.name} does not apply to vLLM {version}"
            if (text is None) != (old is None):
                raise CannotJudge(f"{failure}: {origin} {'already exists' if text else 'does not exist'} there.")
            patched.texts[origin] = None
            patched.texts[name] = _apply_hunks(text or "", file, failure, name) if new else None
    return patched


def _repository_path(name: str, patch: Patch) -> str | None:
    """Strips what diff tools put in front: a/ and b/, or the name of a checkout."""
    if name.strip() == "/dev/null":
        return None
    parts = PurePosixPath(name.strip(' "')).parts
    if ".." in parts:
        raise InputError(f"{patch.name} names {name}, which is outside the vLLM repository.")
    git_prefix = len(parts[0]) == 1 and parts[0] != "/" if parts else False
    if "vllm" in parts[:-1] and not git_prefix:
        start = parts.index("vllm")
        start += parts[start + 1] == "vllm"
    else:
        start = int(git_prefix)
    return "/".join(parts[start:])


def _apply_hunks(text: str, hunks: Any, failure: str, name: str) -> str:
    """Like `git apply`: context must match, but may have moved. Trailing blanks, which editors trim, don't count."""
    lines = text.removesuffix("\n").split("\n") if text else []
    shift = floor = 0
    for number, hunk in enumerate(hunks, 1):
        before, after = ([it.value.rstrip("\n") for it in side] for side in (hunk.source_lines(), hunk.target_lines()))
        stated = hunk.source_start - bool(before)
        place = _find(lines, before, stated + shift, floor)
        if place is None:
            advice = "Rebase it onto that release, or choose its own with --vllm."
            if after and _find(lines, after, stated + shift, floor) is not None:
                advice = "The change is already there."
            raise CannotJudge(f"{failure}: hunk {number} of {name} has no match. {advice}")
        lines[place : place + len(before)] = after
        floor = place + len(after)
        shift = floor - stated - len(before)
    return "".join(f"{line}\n" for line in lines)


def _find(lines: list[str], wanted: list[str], near: int, floor: int) -> int | None:
    trimmed, wanted = [line.rstrip() for line in lines], [line.rstrip() for line in wanted]
    places = range(floor, len(lines) - len(wanted) + 1)
    matches = [place for place in places if trimmed[place : place + len(wanted)] == wanted]
    return min(matches, key=lambda place: abs(place - near), default=None)
