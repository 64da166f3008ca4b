"""The records of a scenario. Each field is a key of the file, and docs/scenarios.md says what it means.

A key is declared only here. Its type decides how it is read and checked, how `trace shrink` makes it smaller, and
whether it is replaced before the scenario is shared.
"""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from vllm_trace.traces.scenario.workload import Arrival

EOS_TOKEN_ID = 2
REASONING_WORDS = {259: "<think>", 260: "</think>", 261: "<tool_call>", 262: "</tool_call>"}
"""What these ids stand for in an engine with a reasoning parser."""
REASONING_END = 260

ENGINE_DEFAULTS: dict[str, Any] = {
    "async_scheduling": False,
    "block_size": 16,
    "num_gpu_blocks_override": 64,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
}

MAMBA2, GDN = MAMBA_TYPES = ("mamba2", "gdn")
MambaType = Annotated[str, "one of MAMBA_TYPES"]
Count = Annotated[int, "0 or more"]
Positive = Annotated[int, "1 or more"]
Recorded = Annotated[int, "1 or more, and stored in a trace as a 64-bit number"]
Turns = Annotated[int, "turns of the busy loop for which the outside world makes the engine wait"]
Seconds = Annotated[int, "of the simulated clock"]
PrefixLength = Annotated[int | None, "a number of tokens from the start of the request's prompt"]
Tokens = Annotated[tuple[int, ...], "token ids"]
Ids = Annotated[tuple[str, ...], "ids of requests that were submitted before"]
Name = Annotated[str | None, "a user's word, of which only equality matters"]


DECODER, PREFILLER = ENGINES = ("decoder", "prefiller")
On = Annotated[str | None, "one of `ENGINES`, where there are two. None leaves it to the router, or means both"]
RANKS = "data_parallel_size"
Rank = Annotated[int | None, "one of the data-parallel ranks. None leaves it to the load balancer, or means all"]


def rank_name(number: int) -> str:
    return f"rank {number}"


@dataclass(frozen=True)
class Image:
    """Prompt positions that an encoder fills. Equal names are equal images."""

    name: str
    at: Count
    length: Positive


@dataclass(frozen=True)
class Draft:
    """How many drafts are proposed and accepted from one output token on, counted from 0. None stands for all."""

    at: Count
    proposed: Count | None = None
    accepted: Count | None = None


@dataclass(frozen=True)
class Send:
    """`submit`, `update` or `close`: the engine gets all three as a request."""

    place: str
    """Where it stands in the file, for messages."""
    do: str
    id: str
    prompt: Tokens = (0,)
    max_tokens: Recorded = 16
    resumable: bool = False
    priority: int = 0
    pooling: bool = False
    sampling: dict[str, Any] | None = None
    says: Tokens = ()
    drafts: tuple[Draft, ...] = ()
    salt: Name = None
    kv_load: PrefixLength = None
    kv_load_sync: bool = False
    kv_save: bool = False
    kv_save_on_abort: bool = True
    kv_lookup_delay: Turns = 0
    grammar_delay: Turns = 0
    reasoning: Count = 0
    reasoning_ended: bool = False
    lora: Name = None
    images: tuple[Image, ...] = ()
    embeddings: Name = None
    on: On = None
    rank: Rank = None


_BASIC = ("place", "do", "id", "prompt", "max_tokens")
OPTIONS: dict[str, Any] = {it.name: it.default for it in fields(Send) if it.name not in _BASIC}
"""The optional keys of a `submit`, with their defaults."""


def options_of(*kinds: object) -> list[str]:
    """The names of those that have one of these types."""
    return [name for kind in kinds for name in OPTIONS if Send.__annotations__[name] == kind]


@dataclass(frozen=True)
class Cancel:
    id: str
    on: On = None
    by_the_server: bool = False


@dataclass(frozen=True)
class Utility:
    method: str
    args: tuple[Any, ...] = ()
    on: On = None


@dataclass(frozen=True)
class KvDone:
    loaded: Ids = ()
    saved: Ids = ()
    failed: Ids = ()


LOADS, SAVES = DIRECTIONS = ("loads", "saves")
LOOKUPS = "lookups"
PROMPT, LATE, LOST = DELIVERIES = ("prompt", "late", "lost")


@dataclass(frozen=True)
class Land:
    copies: str | None = None
    """One of `DIRECTIONS`, or None for both."""


@dataclass(frozen=True)
class Fail:
    copies: str | None = None
    """As for `Land`, or `LOOKUPS`."""


@dataclass(frozen=True)
class Wait:
    seconds: Seconds


@dataclass(frozen=True)
class Network:
    notifications: str
    """One of `DELIVERIES`."""


@dataclass(frozen=True)
class Kill:
    engine: str


REQUESTS, OUTPUTS, READS = QUEUES = ("requests", "outputs", "reads")
"""From the frontend to the core, from the core to the frontend, and from the frontend to its clients."""
REPORTS, WAKEUPS, STATS = "reports", "wakeups", "stats"
"""From a rank to the coordinator, from the coordinator to a rank, and between the coordinator and the load balancer."""
QUEUES_OF_RANKS = (REQUESTS, OUTPUTS, REPORTS, WAKEUPS, STATS)
DELTA, CUMULATIVE, FINAL_ONLY = OUTPUT_KINDS = ("delta", "cumulative", "final_only")


@dataclass(frozen=True)
class Hold:
    queues: tuple[str, ...] = ()
    """Those of `QUEUES`, or of `QUEUES_OF_RANKS`, that deliver nothing from now on."""
    rank: Rank = None


@dataclass(frozen=True)
class Collective:
    pass


BetweenEngines = Wait | Network | Kill
Arriving = Send | Cancel | Utility | KvDone | Land | Fail | Hold | Collective | BetweenEngines


@dataclass(frozen=True)
class Step:
    times: Positive = 1
    during: tuple[Arriving, ...] = ()
    ready: bool = False
    on: On = None
    rank: Rank = None


@dataclass(frozen=True)
class Load:
    prefix: str
    arrivals: tuple[Arrival, ...]


@dataclass(frozen=True)
class Drain:
    pass


@dataclass(frozen=True)
class Expect:
    finished: Ids


Line = Arriving | Step | Load | Drain | Expect
VERBS: dict[str, Any] = {
    "abort": Cancel,
    "step": Step,
    "kv_done": KvDone,
    "land": Land,
    "fail": Fail,
    "wait": Wait,
    "network": Network,
    "kill": Kill,
    "hold": Hold,
    "collective": Collective,
    "call": Utility,
    "drain": Drain,
    "expect": Expect,
}
"""By the value of `do`, the records other than `Send` and `Load`."""


@dataclass(frozen=True)
class Model:
    vocab_size: int = 32000
    sliding_window: Positive | None = None
    window_block_size: Positive | None = None
    mamba: bool = False
    mamba_type: MambaType | None = None
    mamba_checkpoint_alignment: Positive | None = None
    mrope: bool = False
    drafter_sees_images: bool = False
    late_outputs: bool = False
    warms_up: bool = False
    reuses_memory: bool = False
    wrong_draft_every: Positive | None = None
    reorder_batch_threshold: Recorded | None = None
    kernel_block_size: Positive | None = None
    runner: str | None = None
    worker_clock_ahead: Seconds = 0


@dataclass(frozen=True)
class Scenario:
    name: str
    """Where it came from, for messages."""
    script: tuple[Line, ...]
    title: str = ""
    vllm: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    model: Model = Model()
    prefiller: dict[str, Any] = field(default_factory=dict)
    """The settings in which it differs from the decoder, whose own are `engine`."""
    frontend: bool = False
    offline: bool = False
    """Its data-parallel ranks have no coordinator."""

    def actions(self) -> list[Line]:
        """Every line, and every action during a step."""
        return [it for line in self.script for it in ((line, *line.during) if isinstance(line, Step) else (line,))]

    def sends(self) -> list[Send]:
        return [line for line in self.actions() if isinstance(line, Send)]

    def ids(self) -> list[str]:
        return list(dict.fromkeys(send.id for send in self.sends()))

    def setting(self, name: str) -> Any:
        return self.engine.get(name, ENGINE_DEFAULTS.get(name))

    @property
    def ranks(self) -> int:
        return int(self.engine.get(RANKS, 1))

    @property
    def connector(self) -> Any:
        """The name of the real KV connector that it runs, if any."""
        config = self.engine.get("kv_transfer_config")
        return config.get("kv_connector") if isinstance(config, dict) else None

    @property
    def needs_connector(self) -> bool:
        asked = any(it.kv_load is not None or it.kv_save or it.kv_lookup_delay for it in self.sends())
        return asked or "kv_transfer_config" in self.engine
