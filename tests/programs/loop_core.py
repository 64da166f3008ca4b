"""The engine of bare_core.py as an EngineCoreProc, with its queues and its busy loop but no sockets."""

import contextlib
import itertools
from unittest.mock import patch

import bare_core  # isort: skip

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc, EngineZmqAddresses

_call_ids = itertools.count(1)


class NoSockets:
    @contextlib.contextmanager
    def _perform_handshakes(self, *args, **kwargs):
        yield EngineZmqAddresses(inputs=[], outputs=[])

    def process_input_sockets(self, *args):
        args[-1].set()

    def process_output_sockets(self, *args):
        pass


def build(base=EngineCoreProc, **settings):
    cls = type(base.__name__, (NoSockets, base), {})
    with patch.object(bare_core, "EngineCore", lambda config, *rest: cls(config, True, "", *rest)):
        core = bare_core.build(**settings)
    core.process_input_queue_block = False
    return core


def call(core, name, *args):
    core.input_queue.put_nowait((EngineCoreRequestType.UTILITY, (0, next(_call_ids), name, args)))
    core._process_input_queue()


def turn(core, times=1):
    for _ in range(times):
        core._process_input_queue()
        core._process_engine_step()


def drain(core):
    while core.scheduler.has_requests() or core.batch_queue:
        turn(core)
