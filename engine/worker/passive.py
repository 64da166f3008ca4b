"""Stand-ins for parts of the worker that the model runner only keeps informed: samplers, drafters, process groups.

Each release gives these parts new hooks, such as `add_request` or `prepare_propose`. So a stand-in lists none of them,
and looks at the class that it stands for instead. A method that returns nothing there does nothing here. Any other
member is missing unless the stand-in defines it, so no made-up None can reach vLLM's code and pass for its own bug.
"""

import ast
import functools
import inspect
import textwrap
from typing import Any, NoReturn

from vllm_trace.engine.interface import StandInFailed
from vllm_trace.engine.standins.link import nothing


class Passive:
    def __init__(self, *real_classes: type, **members: Any) -> None:
        self._real_classes = real_classes
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        for real in vars(self).get("_real_classes", ()):
            member = inspect.getattr_static(real, name, self)
            if member is None or isinstance(member, bool | int | str):
                return member
            if inspect.isfunction(member) and _returns_nothing(member):
                return nothing
        names = " or ".join(it.__name__ for it in vars(self).get("_real_classes", ()))
        raise AttributeError(f"the stand-in for {names or 'a part of the worker'} has no {name}", name=name, obj=self)


class Unavailable:
    """A value that only a real sampler or drafter would have. vLLM may pass it on, but not use it."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any) -> NoReturn:
        raise StandInFailed(f"the model runner reads {self._what}, which the stand-ins don't have")

    __getattr__ = __getitem__ = __iter__ = __len__ = __call__ = _refuse


@functools.cache
def _returns_nothing(function: Any) -> bool:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    if definition.returns is not None:
        return ast.unparse(definition.returns) == "None"
    results = (it for it in ast.walk(definition) if isinstance(it, ast.Return | ast.Yield))
    return all(it.value is None and isinstance(it, ast.Return) for it in results)
