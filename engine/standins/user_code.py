"""The files that the user named with `--code`, and the scheduler class that they give to scenarios."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_trace.traces.errors import CannotJudge, InputError

modules: list[ModuleType] = []


def load(paths: Sequence[str]) -> None:
    """Import the files that the user, and never a trace, has named. Each is imported once in a process."""
    for path in map(Path, paths[len(modules) :]):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if spec is None or spec.loader is None:
            raise InputError(f"--code {path} is not a Python file.")
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise CannotJudge(f"--code {path} can't be imported: {type(error).__name__}: {error}") from error
        modules.append(module)


def scheduler_class(*, async_scheduling: bool) -> type | None:
    """The subclass of vLLM's Scheduler that the files define. Of a sync and an async one, the one that fits."""
    names = {module.__name__ for module in modules}
    values = {it for module in modules for it in vars(module).values() if isinstance(it, type)}
    defined = [it for it in values if issubclass(it, Scheduler) and it.__module__ in names]
    fitting = [it for it in defined if issubclass(it, AsyncScheduler) == async_scheduling] or defined
    leaves = [it for it in fitting if not any(other is not it and issubclass(other, it) for other in fitting)]
    if len(leaves) > 1:
        listed = ", ".join(sorted(it.__name__ for it in leaves))
        raise InputError(f"--code defines several schedulers ({listed}), and a scenario runs on one. Keep only that.")
    return leaves[0] if leaves else None
