"""Get a callback for every EngineCore that this process builds, without importing vLLM ourselves."""

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CORE = "vllm.v1.engine.core"
_EXECUTOR = "vllm.v1.executor.multiproc_executor"
_OUTPUT_PROCESSOR = "vllm.v1.engine.output_processor"
_RAY = "ray.actor"
_HOOKED = "_vllm_trace_hooked"


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(self, fullname: str, path: object, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._name:
                    self._callback(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def _after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def on_engine_built(callback: Callable[[Any], None]) -> None:
    def hook(module: Any) -> None:
        if getattr(module, _HOOKED, False) or not hasattr(module, "EngineCore"):
            return
        setattr(module, _HOOKED, True)
        build = module.EngineCore.__init__
        _call_back_after_init(module.EngineCore, callback)
        _catch_up(module, build, callback)

    _after_import(_CORE, hook)


def _catch_up(module: Any, build: Any, callback: Callable[[Any], None]) -> None:
    """A plugin is first loaded inside `EngineCore.__init__`. Call back when that one gets to its last lines."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not inspect.unwrap(build).__code__:
        frame = frame.f_back
    if frame is None or not hasattr(module, "freeze_gc_heap"):
        return
    core, finish = frame.f_locals["self"], module.freeze_gc_heap

    def call_and_finish() -> None:
        module.freeze_gc_heap = finish
        callback(core)
        finish()

    module.freeze_gc_heap = call_and_finish


def on_output_processor_built(callback: Callable[[Any], None]) -> None:
    """Call back with each OutputProcessor, of which a Python frontend has one."""

    def hook(module: Any) -> None:
        if getattr(module, _HOOKED, False) or not hasattr(module, "OutputProcessor"):
            return
        setattr(module, _HOOKED, True)
        _call_back_after_init(module.OutputProcessor, callback)

    _after_import(_OUTPUT_PROCESSOR, hook)


def _call_back_after_init(cls: Any, callback: Callable[[Any], None]) -> None:
    build = cls.__init__

    @functools.wraps(build)
    def build_and_call(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        callback(self)

    cls.__init__ = build_and_call


def on_worker_class(callback: Callable[[Any], None]) -> None:
    """Call back with the class whose instances are the multiprocess executor's worker processes."""

    def hook(module: Any) -> None:
        if hasattr(getattr(module, "WorkerProc", None), "handle_output"):
            callback(module.WorkerProc)

    _after_import(_EXECUTOR, hook)


def on_ray_actor_class(callback: Callable[[Any], None]) -> None:
    """Call back with Ray's `ActorClass`, if this process ever imports Ray."""
    _after_import(_RAY, lambda module: callback(getattr(module, "ActorClass", None)))
