"""What the loop in `run/` asks of a driver. `World` lists what the stand-ins ask of it in the middle of a step."""

from abc import abstractmethod
from collections.abc import Iterator

from vllm_trace.engine.interface import Move, World
from vllm_trace.replayer.results import Fidelity
from vllm_trace.traces import events as ev


class Driver(World):
    def __init__(self) -> None:
        self.fidelity = Fidelity()

    @abstractmethod
    def moves(self) -> Iterator[Move]:
        """What reaches the engine next. The loop makes each move, and updates the run's state, before it asks again."""

    def before_event(self, step: int, event: ev.Event) -> None:
        """The tap has emitted an event, and no observer has seen it yet. Raising `Halt` ends the run."""

    def after_event(self, step: int, event: ev.Event) -> None:
        """The run's state has been updated with the event."""

    def after_move(self) -> None:
        """The engine has returned, and no observer has been told yet. Raising `Halt` ends the run."""

    def time_us(self) -> int | None:
        """The time on its simulated clock, if it has one."""
        return None

    @property
    def knows_that_the_step_ends(self) -> bool:
        """The recorded engine finished the current step, so if it hangs in a replay, that is not vLLM's doing."""
        return False
