"""Keep vLLM's bytecode by its source's hash, so that a checkout, a commit or a patch compiles only what is new.

Python's own cache goes by path and time, which would make every temporary copy start from nothing.
"""

import _imp
import contextlib
import hashlib
import marshal
import os
import sys
from collections.abc import Collection
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from vllm_trace.engine import line_probes


def install(source: str, store: Path, measured: Collection[str]) -> None:
    """For the modules under the folder `source`. The files in `measured`, named from there, get probes."""
    line_probes.install()
    probing = Path(line_probes.__file__).read_bytes()

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            text, file = self.get_data(self.path), self.path.removeprefix(f"{source}{os.sep}")
            key = text + probing + os.fsencode(file) if file in measured else text
            stored = store / hashlib.sha256(key).hexdigest()[:32]
            try:
                code: CodeType = marshal.loads(stored.read_bytes())
            except (OSError, EOFError, ValueError):
                if file in measured:
                    code = line_probes.compile_with_probes(text, self.path, file)
                else:
                    code = self.source_to_code(text, self.path)
                with contextlib.suppress(OSError):
                    (draft := stored.with_suffix(f".{os.getpid()}")).write_bytes(marshal.dumps(code))
                    draft.replace(stored)
            _imp._fix_co_filename(code, self.path)  # type: ignore[attr-defined]
            return code

    def find(folder: str) -> FileFinder:
        if not f"{folder}{os.sep}".startswith(f"{source}{os.sep}"):
            raise ImportError
        return FileFinder(folder, (Loader, SOURCE_SUFFIXES))

    sys.path_hooks.insert(0, find)
    sys.path_importer_cache.pop(source, None)
