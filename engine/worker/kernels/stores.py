"""Read from a Triton kernel's source which of its pointer arguments it writes through."""

import ast
from collections.abc import Iterator, Mapping, Sequence


def written_arguments(kernel: ast.FunctionDef, helpers: Mapping[str, Sequence[bool]]) -> set[str]:
    """`helpers` says, for each kernel that this one calls, which of its arguments it writes through."""
    pointers: list[ast.expr] = []
    assigned: dict[str, list[ast.expr]] = {}
    for node in ast.walk(kernel):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned.setdefault(node.targets[0].id, []).append(node.value)
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            written = [True] if called.startswith(("tl.store", "tl.atomic_")) else helpers.get(called, ())
            pointers += [it for it, is_written in zip(node.args, written, strict=False) if is_written]
    names: set[str] = set()
    for pointer in pointers:  # the list grows by the values of the local names in it
        for name in set(_bases(pointer)) - names:
            names.add(name)
            pointers += assigned.get(name, ())
    return names.intersection(it.arg for it in kernel.args.args)


def _bases(pointer: ast.expr) -> Iterator[str]:
    """The names that are summed. What is multiplied or loaded is an offset."""
    if isinstance(pointer, ast.Name):
        yield pointer.id
    elif isinstance(pointer, ast.BinOp) and isinstance(pointer.op, ast.Add | ast.Sub):
        yield from (*_bases(pointer.left), *_bases(pointer.right))
    elif isinstance(pointer, ast.Subscript):
        yield from _bases(pointer.value)
