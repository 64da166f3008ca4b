"""Find every name that this package imports from vLLM and that a given vLLM lacks, without running either.

An engine's process dies at the first such import. Reading the source names them all at once.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.engine.provision.patch import text_in
from vllm_trace.engine.replayed_code import RUNNERS

_ENGINE = Path(__file__).parent.parent
_ONLY_FOR_THE_V1_RUNNER = "v1.py"


def missing_imports(source: Path) -> dict[str, str]:
    """Map each missing name to the file of ours that imports it. `source` holds the `vllm` package."""
    has_v1_runner = _text_of(source, RUNNERS["V1"].partition(":")[0]) is not None
    missing = {}
    for path in sorted(_ENGINE.rglob("*.py")):
        file = path.relative_to(_ENGINE).as_posix()
        if has_v1_runner or path.name != _ONLY_FOR_THE_V1_RUNNER:
            for module, name in _imports_from_vllm(path):
                if not _offers(source, module, name):
                    missing[f"{module}.{name}"] = f"engine/{file}"
    return missing


def _imports_from_vllm(path: Path) -> Iterator[tuple[str, str]]:
    """The module-level imports. One inside a function is there because only some releases have it."""
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] == "vllm":
            yield from ((node.module, alias.name) for alias in node.names)


def _offers(source: Path, module: str, name: str) -> bool:
    if _text_of(source, f"{module}.{name}") is not None:
        return True
    text = _text_of(source, module)
    return text is not None and re.search(rf"\b{name}\b|import \*", text) is not None


def _text_of(source: Path, module: str) -> str | None:
    stem = module.replace(".", "/")
    text = text_in(source, f"{stem}.py")
    return text_in(source, f"{stem}/__init__.py") if text is None else text
