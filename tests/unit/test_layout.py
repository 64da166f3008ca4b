"""The source keeps the layout of docs/development.md: imports point one way, and each folder and module stays small."""

import ast
import graphlib
import sys
import tomllib
from collections import Counter, defaultdict

from tests.support import ROOT

TOP_FOLDERS = ["cli", "tui", "replayer", "recorder", "engine", "traces"]
VLLM_AND_ITS_PACKAGES = {"vllm", "torch", "numpy", "msgspec", "triton", "transformers", "tokenizers", "xgrammar", "zmq"}
MOST_MODULES = 16
SOURCES = {
    ".".join(("vllm_trace", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for folder in TOP_FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in SOURCES.items()}


def imports_of(name):
    """Those inside functions, and those for type checking, too."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (it if it in SOURCES else node.module for it in names)


IMPORTS = {name: set(imports_of(name)) for name in SOURCES}


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def between_siblings(imports):
    """If `a.b.c` imports `a.d.e`, then `a.b` imports `a.d`."""
    graph = defaultdict(set)
    for name, imported in imports.items():
        for other in imported:
            mine, theirs = name.split("."), other.split(".")
            for depth in range(1, min(len(mine), len(theirs)) + 1):
                if mine[:depth] != theirs[:depth]:
                    graph[".".join(mine[:depth])].add(".".join(theirs[:depth]))
                    break
    return graph


def test_imports_point_down_the_top_folders():
    rank = {name: TOP_FOLDERS.index(name.split(".")[1]) for name in SOURCES}
    assert [(name, it) for name in SOURCES for it in IMPORTS[name] if rank.get(it, 9) < rank[name]] == []


def test_no_modules_import_each_other_in_a_circle():
    assert circle_in(IMPORTS) is None


def test_no_folders_import_each_other_in_a_circle_at_any_depth():
    assert circle_in(between_siblings({"a.b.one": {"a.c.two"}, "a.c.three": {"a.b.four"}})) is not None
    assert circle_in(between_siblings(IMPORTS)) is None


def test_no_folder_has_too_many_modules_side_by_side():
    files = [*SOURCES.values(), *(ROOT / "tests").rglob("*.py")]
    counts = Counter(path.parent for path in files if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_every_module_has_a_docstring():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_only_the_engine_folder_imports_vllm():
    knowing = {name for name in SOURCES if any(it.split(".")[0] in ("vllm", "torch") for it in IMPORTS[name])}
    assert {name.split(".")[1] for name in knowing} == {"engine"}


def test_the_tap_needs_only_the_standard_library_and_what_vllm_brings():
    reached, queue = set(), ["vllm_trace.recorder.plugin"]
    while queue:
        if (name := queue.pop()) not in reached:
            reached.add(name)
            if name in SOURCES:
                queue += [*IMPORTS[name], name.rpartition(".")[0]]
    assert "vllm_trace.engine.tap.core" in reached
    assert {it.split(".")[0] for it in reached} - sys.stdlib_module_names - VLLM_AND_ITS_PACKAGES == {"vllm_trace"}


def test_every_package_is_installed_with_its_data_and_nothing_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    setuptools = project["tool"]["setuptools"]
    packages = {name for name, path in SOURCES.items() if path.name == "__init__.py"}
    assert packages.union(setuptools["package-data"]) == set(setuptools["packages"])
    assert [it for it in project["project"]["dependencies"] if "==" in it or "<" in it or "torch" in it] == []
