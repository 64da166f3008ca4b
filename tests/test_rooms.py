"""Imports point down the table in docs/development.md, and the tap needs nothing that vLLM doesn't bring."""

import ast
import sys
import tomllib

from support import HERE

ROOT = HERE.parent
ROOMS = ["cli", "tui", "replayer", "recorder", "engine", "traces"]
VLLM_AND_ITS_PACKAGES = {"vllm", "torch", "numpy", "msgspec", "triton", "transformers", "tokenizers", "xgrammar"}
SOURCES = {
    ".".join(("vllm_trace", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for room in ROOMS
    for path in (ROOT / room).rglob("*.py")
}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in SOURCES else node.module for name in names)


def test_imports_point_down():
    rank = {name: ROOMS.index(name.split(".")[1]) for name in SOURCES}
    upward = [(name, it) for name, path in SOURCES.items() for it in imports_of(path) if rank.get(it, 9) < rank[name]]
    assert upward == []


def test_only_the_engine_room_imports_vllm():
    knowing = {
        name for name, path in SOURCES.items() if any(it.split(".")[0] in ("vllm", "torch") for it in imports_of(path))
    }
    assert {name.split(".")[1] for name in knowing} == {"engine"}


def test_the_tap_needs_only_the_standard_library_and_what_vllm_brings():
    reached, queue = set(), ["vllm_trace.recorder.plugin"]
    while queue:
        if (name := queue.pop()) not in reached:
            reached.add(name)
            if name in SOURCES:
                queue += [*imports_of(SOURCES[name]), name.rpartition(".")[0]]
    assert "vllm_trace.engine.tap.core" in reached
    assert {it.split(".")[0] for it in reached} - sys.stdlib_module_names - VLLM_AND_ITS_PACKAGES == {"vllm_trace"}


def test_every_package_is_installed_and_nothing_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {name for name, path in SOURCES.items() if path.name == "__init__.py"}
    assert packages <= set(project["tool"]["setuptools"]["packages"])
    assert [it for it in project["project"]["dependencies"] if "==" in it or "<" in it or "torch" in it] == []
