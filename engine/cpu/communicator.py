"""The device communicator of the CPU server. It is vLLM's plain one over gloo."""

from types import SimpleNamespace
from typing import Any

from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class Communicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A runner in lockstep asks about the all-to-all between experts, though the model has none to use it."""
        super().__init__(*args, **kwargs)
        self.all2all_manager = SimpleNamespace(support_fault_tolerance=False, destroy=lambda: None)
