"""Note each time that the host waits for the device: what it called, where, and after how many batches.

The number of batches shows a wait that has only moved, as when an output is read before the next batch is launched.
"""

import contextlib
import functools
import re
import sys
import warnings

import torch

_READS = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__")
_CUDA_WARNING = ".*synchronizing CUDA operation"


class SyncWatch:
    def __init__(self, device_type):
        """Call this before vLLM makes its events. On the CPU every tensor counts as the device's."""
        self.syncs = []
        self._device_type = device_type
        self._batches_launched = None
        for name in _READS:
            setattr(torch.Tensor, name, self._noting(getattr(torch.Tensor, name), f"Tensor.{name}", self._is_on_device))
        # torch.Event is a C type, whose methods can't be replaced.
        torch.Event = type("Event", (torch.Event,), {})
        for owner, what in (
            (torch.Event, "Event"),
            (torch.cuda.Event, "Event"),
            (torch.cuda.Stream, "Stream"),
            (torch.cuda, "device"),
            (torch.accelerator, "device"),
        ):
            owner.synchronize = self._noting(owner.synchronize, f"{what}.synchronize", lambda *args: True)

    @contextlib.contextmanager
    def watching(self, batches_launched):
        """On a GPU, torch also reports the operations that wait without being asked to, such as a blocking copy."""
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _CUDA_WARNING)
            warnings.showwarning = functools.partial(self._on_warning, warnings.showwarning)
            self._batches_launched = batches_launched
            self._set_debug_mode("warn")
            try:
                yield
            finally:
                self._set_debug_mode("default")
                self._batches_launched = None

    def _set_debug_mode(self, mode):
        if self._device_type == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def _is_on_device(self, tensor, *args):
        return tensor.device.type == self._device_type

    def _noting(self, function, what, applies):
        @functools.wraps(function)
        def note_and_call(*args, **kwargs):
            if self._batches_launched and applies(*args):
                caller = sys._getframe(1)
                self._note(what, caller.f_code.co_filename, caller.f_lineno)
            return function(*args, **kwargs)

        return note_and_call

    def _on_warning(self, show, message, category, file, line, *rest):
        if re.match(_CUDA_WARNING, str(message)):
            self._note("a synchronizing CUDA operation", file, line)
        else:
            show(message, category, file, line, *rest)

    def _note(self, what, file, line):
        if not file.endswith("triton/runtime/interpreter.py"):  # that is the device itself
            place = "/".join(file.split("/")[-3:])
            self.syncs.append(f"{what} at {place}:{line}, after batch {self._batches_launched()}")
