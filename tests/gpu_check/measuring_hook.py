"""The `sitecustomize` of the run that is measured. Each of its processes writes down the files that it has loaded.

A package that is imported only where the importer can do without it, such as OpenTelemetry, is withheld.
"""

import ast
import atexit
import functools
import json
import os
import sys
from pathlib import Path

_NEVER_WITHHELD = {*sys.stdlib_module_names, "torch", "triton"}


@functools.cache
def _optional_lines(file):
    """Those in a `try` that goes on after an ImportError."""
    lines = set()
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        for handler in node.handlers if isinstance(node, ast.Try) else ():
            catches = "ImportError" in ast.dump(handler.type) if handler.type else False
            if catches and not any(isinstance(it, ast.Raise) for it in ast.walk(handler)):
                lines.update(range(node.lineno, node.body[-1].end_lineno + 1))
    return lines


class WithholdOptionalPackages:
    def find_spec(self, name, path=None, target=None):
        if path is not None or name in _NEVER_WITHHELD:
            return
        importer = sys._getframe(1)
        while importer and importer.f_code.co_filename.startswith("<frozen"):
            importer = importer.f_back
        file = importer.f_code.co_filename if importer else ""
        if os.path.isfile(file) and importer.f_lineno in _optional_lines(file):
            raise ModuleNotFoundError(f"{name} is withheld", name=name)


def serialise():
    modules = [vars(it).get("__file__") for it in list(sys.modules.values()) if isinstance(it, type(sys))]
    libraries = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    files = [it for it in modules + libraries if isinstance(it, str)]
    Path(f"loaded-{os.getpid()}.json").write_text(json.dumps({"files": files, "path": sys.path}))


sys.meta_path.insert(0, WithholdOptionalPackages())
atexit.register(serialise)
