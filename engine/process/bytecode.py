"""Keep vLLM's bytecode by its source's hash, so that a checkout, a commit or a patch compiles only what is new.

Python's own cache goes by path and time, which would make every temporary copy start from nothing.
"""

import _imp
import contextlib
import hashlib
import marshal
import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType


def install(source: str, store: Path) -> None:
    """For the modules under the folder `source`."""

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            text = self.get_data(self.path)
            stored = store / hashlib.sha256(text).hexdigest()[:32]
            try:
                code: CodeType = marshal.loads(stored.read_bytes())
            except (OSError, EOFError, ValueError):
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
