"""The plain, typed records through which the replayer sees an engine. Importing this doesn't import vLLM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from vllm_trace.traces.events import Action, Drafts, Fields, ModelOutput

POOLED = "pooled"
"""A guided model output lists under this key the requests whose pooling result is ready."""
FAILED_LOADS = "failed_loads"
"""And under this one the blocks of each load that failed."""


class Halt(BaseException):
    """Ends a replay from inside vLLM's call stack. It is no Exception, so that vLLM can't catch it."""


class StandInFailed(Halt):
    """Our own code failed, which says nothing about vLLM."""


class RequestState(NamedTuple):
    status: str
    num_prompt_tokens: int
    num_tokens: int
    num_computed_tokens: int
    num_output_placeholders: int

    @property
    def finished(self) -> bool:
        return self.status.startswith("FINISHED")


@dataclass(frozen=True)
class KvGroup:
    block_size: int
    positional: bool
    """Each slot holds the keys and values of one position. Not so for Mamba state or cross-attention."""
    window: int | None
    """How many positions a token attends to, itself included, if not to all."""


@dataclass(frozen=True)
class Limits:
    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    vocab_size: int
    num_blocks: int
    num_speculative_tokens: int
    groups: tuple[KvGroup, ...]
    pooling: bool
    autoregressive: bool


Allowed = Callable[[str, int], Sequence[int] | None]
"""The tokens that a request's grammar allows after so many accepted drafts; None if it has no grammar."""

Moment = Literal["launch", "poll", "wait"]
"""Where a step lets actions in: as a batch is launched, while its future is polled, or while it is awaited."""


class World(Protocol):
    """What the stand-ins ask. An exact replay answers from the recording, a guided one by request."""

    def batch_is_ready(self) -> bool:
        """The answer of `Future.done()`."""

    def arrivals(self, moment: Moment) -> list[Action]:
        """The frontend actions that reach the engine now, in the middle of a step. Asked until empty."""

    def model_output(self, batch: int, allowed: Allowed) -> ModelOutput: ...

    def drafts(self) -> Drafts | None: ...

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> Fields:
        """The fields of an `Answer`. Without a value, the stand-in gives the neutral one."""
