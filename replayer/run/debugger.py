"""Stop in Python's debugger inside vLLM, at a step or an exception. The engine's standard streams lead to the tool."""

import contextlib
import pdb
import sys
from types import FrameType, TracebackType
from typing import Any, NoReturn

from vllm_trace.engine.interface import Halt
from vllm_trace.engine.source import OUR_FOLDERS, is_scheduling
from vllm_trace.replayer.state.run_state import Observer, RunState
from vllm_trace.traces import events as ev

_HIDDEN = (*OUR_FOLDERS, "<frozen")


class _Pdb(pdb.Pdb):
    def do_quit(self, arg: str) -> NoReturn:
        """pdb's own exception would pass for a crash of vLLM."""
        self.clear_all_breaks()
        self.set_quit()
        raise Halt

    do_q = do_exit = do_EOF = do_quit

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Without the frames of the tap and the driver, so that `where` and `up` show vLLM's."""
        stack, current = super().get_stack(f, t)
        kept = [it for it in stack if it is stack[current] or not it[0].f_code.co_filename.startswith(_HIDDEN)]
        return kept, kept.index(stack[current])


class Debugger(Observer):
    def __init__(self, state: RunState, step: int) -> None:
        super().__init__(state)
        self._step, self._has_stopped = step, False
        # A .pdbrc in the working directory may have come with the trace.
        self._pdb = _Pdb(stdin=sys.stdin, stdout=sys.stdout, skip=["vllm_trace.*"], nosigint=True, readrc=False)

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Turn) and self.state.step == self._step - 1 and not self._has_stopped:
            sys.setprofile(self._stop_in_schedule)

    def _stop_in_schedule(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and is_scheduling(frame.f_code):
            sys.setprofile(None)
            self._has_stopped = True
            print(f"vLLM is about to schedule step {self._step}. `self` is its scheduler; `q` leaves.")
            self._pdb.set_trace(frame)

    def on_exception(self, error: BaseException | None) -> None:
        if error is not None:
            self.close()
            print(f"vLLM has raised {error!r}.")
            self._pdb.reset()
            with contextlib.suppress(Halt):
                self._pdb.interaction(None, error.__traceback__)

    def close(self) -> None:
        sys.setprofile(None)
        sys.settrace(None)
        self._pdb.clear_all_breaks()
