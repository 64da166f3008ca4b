"""The plain, typed records through which the replayer sees an engine. Importing this doesn't import vLLM."""

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from vllm_trace.engine.prompts import Mark
from vllm_trace.engine.scores import SamplerView
from vllm_trace.traces.errors import Cause, Obstacle
from vllm_trace.traces.events import Action, Drafts, Fields, ModelOutput, Turn

POOLED = "pooled"
"""A guided model output lists under this key the requests whose pooling result is ready."""
FAILED_LOADS = "failed_loads"
"""And under this one the blocks of each load that failed."""
LANDING = "landing"
"""Asked what a real connector has copied, a scenario answers under this key which directions of copies land now."""
FAILING = "failing"
"""And under this one which of them fail, and whether the store's lookups do."""
WANTED_LOGPROBS = "wanted_logprobs"
"""With no worker, under this one how many logprobs the batch brings for each token."""
WANTED_PROMPT_LOGPROBS = "wanted_prompt_logprobs"
"""And under this one, by request, for how many positions it brings how many prompt logprobs."""
MAMBA_SHAPES = (4, 2), (1, 2, 1)
"""The stand-in model's convolution and SSM states, the smallest that Mamba2 can have."""


WEIGHT_UPDATE = "update_weights"
"""The method of a `collective_rpc` in which the workers of all data-parallel ranks meet."""


class Halt(BaseException):
    """Ends a replay from inside vLLM's call stack. It is no Exception, so that vLLM can't catch it."""


class Hung(BaseException):
    """A step will never return. It is no Exception, so that vLLM's handlers let it through."""


class StandInFailed(Halt):
    """Raised where a stand-in, or other code of ours inside vLLM's call stack, gives up."""

    def __init__(self, message: str, cause: Cause = Cause.FAILED, *, in_worker: bool = False) -> None:
        super().__init__(message)
        self.obstacle = Obstacle(message, cause, in_worker)


class Crashed(Exception):
    """vLLM raised the exception that is this one's `__cause__`. The tap has emitted the `Crash` event."""

    def __init__(self, *, ours: bool) -> None:
        self.ours = ours
        """A stand-in's shortcoming may have caused it."""


class Replayed(Exception):
    """The base of an exception that a stand-in raises because the recorded outside world did."""


class Deliver(NamedTuple):
    """Queue these actions between two steps, and let the busy loop handle all that is queued."""

    actions: Sequence[Action] = ()


class BusyLoop(NamedTuple):
    """Run a data-parallel rank's own loop, for good. It calls back each time that the engine is at rest."""

    on_rest: Callable[[], None]


Move = Action | Turn | Deliver | BusyLoop
"""One entry into an engine at rest. When it returns, the engine is at rest again."""


class Tally(enum.StrEnum):
    """What the stand-ins count of a real connector's work, to check its statistics by."""

    BYTES_LOADED = enum.auto()
    BYTES_SAVED = enum.auto()
    BLOCKS_LOADED = enum.auto()
    """By SimpleCPUOffloadConnector. The bytes above are OffloadingConnector's."""
    BYTES_TRANSFERRED = enum.auto()
    DESCRIPTORS = enum.auto()
    """Of NIXL's transfers that the connector has seen done. So are the bytes above."""
    FAILED_TRANSFERS = enum.auto()
    """Those that it has seen fail."""


class Place(NamedTuple):
    """A block of the prefiller's KV cache or of the decoder's."""

    engine: str
    block: int


GARBLED = -(2**40)
"""In place of the source of a copy that brings only a part of a block, or brings it to the wrong offset."""


class RequestState(NamedTuple):
    status: str
    num_prompt_tokens: int
    num_tokens: int
    num_computed_tokens: int
    num_output_placeholders: int

    @property
    def finished(self) -> bool:
        return self.status.startswith("FINISHED")

    @property
    def common_status(self) -> str:
        """The status, under the name that the newest releases use."""
        return "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR" if self.status == "WAITING_FOR_FSM" else self.status


@dataclass(frozen=True)
class KvGroup:
    block_size: int
    positional: bool
    """Each slot holds the keys and values of one position. Not so for Mamba state or cross-attention."""
    window: int | None
    """How many positions a token attends to, itself included, if not to all."""

    @property
    def is_full_attention(self) -> bool:
        return self.positional and not self.window


@dataclass(frozen=True)
class Limits:
    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    vocab_size: int
    num_blocks: int
    num_speculative_tokens: int
    most_in_flight: int
    """The size of the batch queue."""
    pipeline_stages: int
    groups: tuple[KvGroup, ...]
    pooling: bool
    autoregressive: bool


class Layer(NamedTuple):
    """One KV cache group of the stand-in model: `full`, `window` or `mamba`."""

    kind: str
    block_size: int | None = None
    window: int | None = None
    mamba_type: str | None = None
    checkpoint_alignment: int | None = None
    """Set if a recurrent layer can save a state from inside a chunk, at multiples of so many tokens."""
    heads: int = 1
    """The KV heads of each worker. A prefiller and a decoder share out the same number among theirs."""


@dataclass(frozen=True)
class Setup:
    """An engine, in terms that any release can be asked for."""

    settings: dict[str, Any]
    """By the names of vLLM's EngineArgs."""
    vocab_size: int
    layers: tuple[Layer, ...]
    tokenizer: bool = False
    encoder_budget: tuple[int, ...] = (0, 0)
    mrope: bool = False
    runner: str | None = None
    ranks: int = 1
    """With more than one, the model is a mixture of experts, so that they step together."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """A recorded engine's further settings, by the names of its config's fields."""
    connector: dict[str, Any] | None = None
    """A recorded engine's kv_transfer_config, if both sides of that connector can run with the stand-in model."""
    names_read: tuple[str, ...] = ()
    """Every name that the recorded engine's code mentions. A request's other fields meant nothing to it."""
    frontend: bool = False


class StateMark(NamedTuple):
    """What a Mamba state holds in the replayed worker: which token it has absorbed last."""

    batch: int
    """0 for a dummy batch."""
    place: int
    """Among that batch's tokens."""
    length: int
    """Of the sequence that the token ends. 0 where attention has written over the state."""

    def packed(self) -> int:
        """Into 63 bits. Only a batch's lowest 23 bits are kept."""
        return self.batch % 2**23 << 40 | self.place % 2**16 << 24 | self.length % 2**24

    @classmethod
    def unpacked(cls, number: int) -> "StateMark | None":
        return cls(number >> 40, number >> 24 & 0xFFFF, number & 0xFFFFFF) if number else None


class StateRead(NamedTuple):
    """What a recurrent layer started from, for the tokens at `place` in a batch. None is an empty state."""

    place: int
    num_tokens: int
    block: int
    state: StateMark | None
    window: StateMark | None
    """The convolution's."""


class Access(NamedTuple):
    """A read or a write of a buffer, and the line of vLLM's that makes or enqueues it."""

    by: str
    """The host or a stream, in words."""
    is_write: bool
    file: str
    line: int
    function: str


class Race(NamedTuple):
    """Two accesses to one buffer that a GPU may make in either order. At least one is a write."""

    first: Access
    second: Access
    is_a_free: bool = False
    """The second frees the buffer, so that the next tensor to be allocated may write it."""


CopyNumber = tuple[int, int]
"""A batch, and which of its accesses to pinned memory by a stream."""
LateCopies = dict[CopyNumber, dict[int, int]]
"""For a copy to the device, the bytes that the host writes before it runs, by their offsets."""


class Sighting(NamedTuple):
    batch: int
    """The first in which a race was seen."""
    copies: LateCopies
    """Those that took part in it. Empty for a race between streams, which can't be played the other way."""


class Duty(enum.Enum):
    """Something that a model runner owes a part around it."""

    CONNECTOR = enum.auto()
    DRAFTER = enum.auto()
    DRAFT_COUNTS = enum.auto()
    DUMMY_BATCH = enum.auto()
    DUMMY_ADAPTERS = enum.auto()
    GRAPHS = enum.auto()
    GRAPH_ADAPTERS = enum.auto()
    POOLS = enum.auto()
    RECEIVES = enum.auto()


class Lapse(NamedTuple):
    duty: Duty
    form: str
    message: str
    batch: int
    """The latest that the worker had been given, or 0 at start-up."""


class AdapterMapping(NamedTuple):
    """What the runner has told the LoRA layers. 0 stands for no adapter."""

    tokens: list[int]
    logits: list[int]
    loaded: frozenset[int]


@dataclass(eq=False)
class ModelInput:
    """What the model received for one batch. Row r has the tokens from `starts[r]` to `starts[r + 1]`."""

    req_ids: list[str]
    starts: list[int]
    seq_lens: list[int]
    ids: list[int]
    positions: list[int]
    slots: list[list[int]]
    """For each KV cache group. One of Mamba state has none, and no tables."""
    tables: list[bytes]
    """For each group, the rows' block tables as 32-bit ids, all padded to the longest."""
    proposed: dict[str, list[int]] = field(default_factory=dict)
    """The latest drafts of each request."""
    sampled_from: list[int] | None = None
    """The tokens whose logits the sampler got, by their place in the batch."""
    sampler: SamplerView | None = None
    graph_query_len: int | None = None
    """If it ran as a CUDA graph for decodes, how many tokens each row had at the capture."""
    picks_graphs_by_shape: bool = False
    """The runner means a prompt of a decode's length to run as one. Only a layer that this harms makes it a fault."""
    fits_a_graph: bool = False
    """A graph was captured for rows of its length, with room for all of them."""
    stray_slots: dict[str, list[int]] = field(default_factory=dict)
    """Those written for no request since the batch before, by what wrote them."""
    metadata_faults: dict[str, str] = field(default_factory=dict)
    """What is wrong with the attention metadata, by field."""
    is_prefilling: Sequence[bool] = ()
    """What the attention metadata says of each row, if it does and is checked."""
    states: dict[int, list[StateRead]] = field(default_factory=dict)
    """For each KV cache group of Mamba state."""
    drafter_writes: list[list[tuple[int, int]]] = field(default_factory=list)
    """For each row, the positions past it that the drafter computed, each with its slot in the first group."""
    may_drop_drafts: bool = False
    """The scheduler can't know how many drafts were found, so the runner leaves out those that weren't."""
    embedded: dict[int, Mark] | None = None
    """If the model takes embeddings, those that are no token's, by their place in the batch."""
    embedded_for_the_drafter: dict[int, Mark] | None = None
    held_embeddings: Collection[str] = ()
    """The requests whose prompt embeddings outlive this batch, in a runner that frees them after the prefill."""
    rope_positions: list[tuple[int, ...]] | None = None
    """Each token's, under M-RoPE."""
    adapters: AdapterMapping | None = None
    earlier_stages: list["ModelInput"] = field(default_factory=list)
    """What the pipeline stages before the last received."""
    is_broadcast_by_choice: bool = False
    """Its sampled tokens went to the earlier stages, from a runner that means to send only those which are needed."""
    started_after: int = 0
    """The latest batch that the last stage had to compute before the first stage could begin this one."""
    output_after: int = 0
    """The latest batch that had to be computed before this one's output could go to the engine."""

    @property
    def stages(self) -> list["ModelInput"]:
        """What each pipeline stage received. This one is the last."""
        return [*self.earlier_stages, self]


class Inherited(NamedTuple):
    """A request at a checkpoint, once the batches in flight have landed."""

    request: Any
    num_prompt_tokens: int
    tokens: list[int]
    tables: tuple[list[int], ...]


class Sampling(NamedTuple):
    """One row, as the sampler meets it."""

    request_id: str
    position: int
    """Where its first token will go."""
    drafts: list[int]


Allowed = Callable[[str, int], Sequence[int] | None]
"""The tokens that a request's grammar allows after so many accepted drafts; None if it has no grammar."""


def anything(request_id: str, index: int) -> Sequence[int] | None:
    """The `Allowed` of a batch without grammars."""
    return None


Moment = Literal["launch", "poll", "wait"]
"""Where a step lets actions in: as a batch is launched, while its future is polled, or while it is awaited."""


class World(Protocol):
    """What the stand-ins ask of everything outside vLLM. The run's driver answers."""

    def batch_is_ready(self) -> bool:
        """The answer of `Future.done()`."""

    def arrivals(self, moment: Moment) -> list[Action]:
        """The frontend actions that reach the engine now, in the middle of a step. Asked until empty."""

    def model_output(self, batch: int, allowed: Allowed, produced: ModelOutput | None) -> ModelOutput:
        """`produced` is the worker's own output, if it is replayed. So it is for `drafts`."""

    def drafts(self, produced: Drafts | None) -> Drafts | None: ...

    def sample(self, batch: int, rows: list[Sampling], allowed: Allowed) -> list[list[int]]:
        """The worker's sampler chooses: for each row the accepted drafts and one token more."""

    def propose(self, batch: int, positions: dict[str, int]) -> list[list[int]]:
        """The worker's drafter chooses, for each request from that position on."""

    def inherited_tokens(self, batch: int) -> dict[str, list[int]]:
        """What a batch brings that was in flight at the checkpoint, and that the rebuilt worker never ran."""

    def worker_fails_now(self) -> bool:
        """Whether the exception that the worker has raised reaches the engine before it waits for that batch."""

    def answer(self, name: str, request_id: str | None, args: list[Any]) -> Fields:
        """The fields of an `Answer`. Without a value, the stand-in gives the neutral one."""
