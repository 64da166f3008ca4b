"""What the stand-ins of one replayed engine share: the driver that they ask, and the way back to the engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar
from unittest import mock

from vllm_trace.engine.interface import Allowed, Inherited, StandInFailed, World
from vllm_trace.engine.tap.state import TapState
from vllm_trace.traces.events import Action, Fields

_P = ParamSpec("_P")
_R = TypeVar("_R")

replaced = functools.partial(mock.patch.object, create=True)
"""Sets an attribute of a module, class or object for a while, whether or not this release has it."""


class ReplayedWorker(Protocol):
    """What the executor needs of `worker/pipeline.py`."""

    failure: Exception | None

    def inherit(self, requests: dict[str, Inherited]) -> None: ...

    def execute(self, batch: int, scheduler_output: Any) -> None: ...

    def sample(self, grammar_output: Any, allowed: Allowed | None) -> None: ...

    def output(self, batch: int) -> Any: ...

    def execute_dummy(self) -> None: ...

    def take_draft_token_ids(self) -> Any: ...

    def reset_encoder_cache(self) -> None: ...


class ConnectorWorker(Protocol):
    """What the executor needs of the worker's side of a connector. See `engine/connectors/`."""

    def as_sent(self, batch: int, scheduler_output: Any) -> Any: ...

    def step(self, sent: Any, output: Callable[[], Any]) -> Any:
        """Do the connector's part of a batch, and return the ModelRunnerOutput that `output` makes, with its report."""


class Link:
    world: World
    core: Any
    deliver: Callable[[Action], None]

    def __init__(self) -> None:
        self.machine: Any = None
        """The `Machine` of `engine/connectors/`, if the engine runs a real connector."""
        self.frontend: Any = None
        """The `Frontend` of `engine/frontend/`, if a scenario asks for one."""
        self.rank: Any = None
        """The `Rank` of `engine/ranks/`, if the engine runs in lockstep with others."""
        self.reruns_the_connector = False
        """Only its scheduler's side runs, as a recording configured it."""
        self.tap: TapState | None = None
        self.worker: ReplayedWorker | None = None
        self.connector: ConnectorWorker | None = None
        self.unanswered = False
        """vLLM has asked the workers something for which we have no answer."""

    def ask(self, name: str, request_id: str | None = None, args: Sequence[Any] = ()) -> Fields:
        """Get an answer from the driver, but only at a moment when the tap would record one."""
        if self.tap is None or not self.tap.log.inside:
            return {}
        return self.world.answer(name, request_id, list(args))


def nothing(*args: Any, **kwargs: Any) -> None:
    """In place of what only a device or a model would need."""


def ours(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For code of ours that vLLM calls: a failure in it must never pass for vLLM's."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise StandInFailed(f"{function.__qualname__} raised {type(error).__name__}: {error}") from error

    return guarded


def subclass_with(cls: type, members: dict[str, Any]) -> type:
    """For one instance that must differ. It goes by its base's name, so a trace records it as that."""
    return type(cls.__name__, (cls,), {**members, "__module__": cls.__module__})
