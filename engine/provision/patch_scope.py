"""Find the functions that a patch changes outside the engine core. A replay can't judge code that it never runs."""

import ast
from collections.abc import Callable
from typing import NamedTuple

from vllm_trace.engine.provision.patch import Patched
from vllm_trace.engine.replayed_code import is_replayed
from vllm_trace.traces.errors import CannotJudge

# Switches take effect in the code that reads them, and that code is judged where it lies.
_SWITCHES = "vllm/envs.py"


class Changed(NamedTuple):
    file: str
    qualname: str = ""

    def __str__(self) -> str:
        return f"{self.file} ({self.qualname})" if self.qualname else self.file


def changes_outside_the_core(patched: Patched, old_text: Callable[[str], str | None]) -> list[Changed]:
    """Comments and docstrings are no change. Nor is a new top-level definition, until changed code calls it."""
    found = [Changed(name) for name in patched.compiled]
    for name, text in patched.texts.items():
        old = old_text(name)
        if not name.endswith(".py"):
            if old != text and not name.endswith(".md"):
                found.append(Changed(name))
            continue
        before, after = _definitions(old or "", name), _definitions(text or "", name)
        if old is None or name == _SWITCHES:
            continue
        for qualname in sorted(before.keys() | after.keys()):
            is_new = qualname.partition(".")[0] not in before
            if before.get(qualname) != after.get(qualname) and not is_new and not is_replayed(name, qualname):
                found.append(Changed(name, qualname))
    return found


def _definitions(text: str, name: str) -> dict[str, list[str]]:
    """The syntax of each function, and of what each class and the module hold besides."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise CannotJudge(f"the change leaves {name} with a syntax error: {error}. Correct it.") from error
    for it in ast.walk(tree):
        if isinstance(it, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            it.body = [own for own in it.body if not (isinstance(own, ast.Expr) and type(own.value) is ast.Constant)]
    definitions: dict[str, list[str]] = {}

    def collect(body: list[ast.stmt], scope: str) -> None:
        own = definitions.setdefault(scope, [])
        for node in body:
            qualname = f"{scope}.{getattr(node, 'name', '')}".removeprefix(".")
            if isinstance(node, ast.ClassDef):
                definitions[qualname] = [ast.dump(it) for it in (*node.bases, *node.decorator_list)]
                collect(node.body, qualname)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                definitions.setdefault(qualname, []).append(ast.dump(node))
            else:
                own.append(ast.dump(node))

    collect(tree.body, "")
    return definitions
