"""Look at the code of the vLLM that is loaded: where it lies, whether it was changed, what it reads."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import vllm

from vllm_trace.engine import replayed_code
from vllm_trace.engine.replayed_code import is_replayed

_PACKAGE = os.path.dirname(os.path.dirname(replayed_code.__file__))
OUR_FOLDERS = tuple(os.path.join(_PACKAGE, name, "") for name in ("engine", "recorder", "replayer", "traces"))
_SITE = os.path.dirname(os.path.dirname(vllm.__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib")
_DECORATOR_LIBRARIES = ("typing_extensions", "pydantic", "opentelemetry", "torch", "ray.")


def relative_to_vllm(path: str) -> str | None:
    return path.removeprefix(_SITE) if path.startswith(f"{_SITE}vllm{os.sep}") else None


def is_scheduling(code: CodeType) -> bool:
    return code.co_name == "schedule" and not code.co_filename.startswith(OUR_FOLDERS)


def source_around(file: str, line: int) -> dict[int, str]:
    """A few lines of one of vLLM's own files, by their numbers. `file` may come from a trace."""
    if not re.fullmatch(r"vllm(/\w+)+\.py", file):
        return {}
    lines = linecache.getlines(_SITE + file)
    return {number: lines[number - 1].rstrip() for number in range(max(line - 3, 1), min(line + 2, len(lines)) + 1)}


@cache
def fingerprint() -> dict[str, str]:
    return replayed_code.fingerprint(Path(_SITE))


def has_v1_runner() -> bool:
    return Path(_SITE, "vllm/v1/worker/gpu_model_runner.py").is_file()


def chooses_v2_runner() -> bool:
    """Whether it ever takes the V2 runner by itself. Before that, the runner is an experiment behind a switch."""
    from vllm.config import VllmConfig

    return hasattr(VllmConfig, "use_v2_model_runner") or not has_v1_runner()


def has_two_runners() -> bool:
    return has_v1_runner() and chooses_v2_runner()


def _replayed_modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.v1.") and is_replayed(relative_to_vllm(module.__file__ or "") or ""):
            yield module


def _functions(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, member in list(vars(owner).items()):
        if isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if inspect.isfunction(member):
            yield name, member


def _classes(module: ModuleType) -> list[type]:
    return [it for it in vars(module).values() if isinstance(it, type) and it.__module__ == module.__name__]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def names_read() -> set[str]:
    """Every attribute and global that the replayed code mentions: a bound on the settings that it reads."""
    owners = [owner for module in _replayed_modules() for owner in (module, *_classes(module))]
    functions = [inspect.unwrap(function) for owner in owners for _, function in _functions(owner)]
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    replayed = [code for code in codes if is_replayed(relative_to_vllm(code.co_filename) or "")]
    return {name for code in replayed for name in names_in(code)}


def _is_foreign(function: Any) -> bool:
    path = function.__code__.co_filename
    module = str(function.__globals__.get("__name__"))
    if module == "__main__":
        return True
    in_stdlib = path.startswith(_STDLIB) and "-packages" not in path
    ours = path.startswith(OUR_FOLDERS) or relative_to_vllm(path) is not None
    return not (ours or in_stdlib or path.startswith("<") or module.startswith(_DECORATOR_LIBRARIES))


def foreign_code(core: Any) -> dict[str, str]:
    """Methods of the replayed classes that a plugin or a script has replaced, each with the module that did."""
    found = {}
    for module in _replayed_modules():
        file = relative_to_vllm(module.__file__ or "") or ""
        for cls in _classes(module):
            for name, function in _functions(cls):
                if is_replayed(file, f"{cls.__name__}.{name}") and _is_foreign(function):
                    found[f"{cls.__name__}.{name}"] = str(function.__globals__.get("__name__"))
    for cls in type(core).__mro__:
        for name, function in _functions(cls):
            overrides = any(name in vars(base) for base in cls.__mro__[1:] if base.__module__.startswith("vllm."))
            stepping = name != "__init__" and is_replayed(replayed_code.CORE, name)
            if overrides and stepping and _is_foreign(function):
                found[f"{cls.__name__}.{name}"] = cls.__module__
    return found
