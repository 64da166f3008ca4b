"""Carry the recording into vLLM's Ray actors, which inherit nothing from the process that asks for them."""

import functools
import os
import socket
import sys
from pathlib import Path
from typing import Any

import vllm_trace
from vllm_trace.recorder import settings
from vllm_trace.recorder.notice import Notices

_notices = Notices("Ray")


def carry_into_actors(actor_class: Any, trace: Path) -> None:
    """`actor_class` is Ray's `ActorClass`. Every actor is started by its `_remote`."""
    start = actor_class._remote

    @functools.wraps(start)
    def start_with_the_tap(self: Any, *args: Any, **options: Any) -> Any:
        try:
            if any(it.__module__.startswith("vllm.") for it in self.__ray_metadata__.modified_class.__mro__):
                options["runtime_env"] = _with_the_tap(options.get("runtime_env") or {}, trace)
                _warn_of_other_nodes()
        except Exception as error:
            _notices.once("failed", f"actors may go unrecorded: {type(error).__name__}: {error}. vLLM carries on.")
        return start(self, *args, **options)

    actor_class._remote = start_with_the_tap


def _with_the_tap(runtime_env: Any, trace: Path) -> Any:
    variables = {name: os.environ[name] for name in settings.CARRIED if name in os.environ}
    variables[settings.DIRECTORY] = str(trace)
    variables[settings.CREATOR] = f"{socket.gethostname()} {os.getpid()}"
    own = runtime_env.get("env_vars") or {}
    copy = Path(vllm_trace.__file__).parent.parent
    if settings.PACKER in os.environ and (copy / "sitecustomize.py").is_file():
        inherited = sys.modules["ray"].get_runtime_context().runtime_env.get("env_vars") or {}
        # Ray puts the node's own value in the place of ${PYTHONPATH}.
        rest = own.get("PYTHONPATH") or inherited.get("PYTHONPATH") or "${PYTHONPATH}"
        variables["PYTHONPATH"] = rest if str(copy) in rest.split(os.pathsep) else f"{copy}{os.pathsep}{rest}"
    return sys.modules["ray.runtime_env"].RuntimeEnv(**{**runtime_env, "env_vars": {**own, **variables}})


def _warn_of_other_nodes() -> None:
    if sum(node["Alive"] for node in sys.modules["ray"].nodes()) > 1:
        _notices.once(
            "nodes",
            "an engine on another node is recorded only if this package is installed there, and to that node's own "
            "folder of the trace's name. Each recorded engine logs one line.",
        )
