"""A scenario: a reproducer that a person can write. `scenario_file.py` reads one; docs/scenarios.md explains."""

from dataclasses import dataclass, field
from typing import Any

from vllm_trace.traces.scenario.workload import Arrival

EOS_TOKEN_ID = 2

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


@dataclass(frozen=True)
class Image:
    """Prompt positions that an encoder fills. Equal names are equal images."""

    name: str
    at: int
    length: int


@dataclass(frozen=True)
class Draft:
    """The fate of the drafts that begin at one output token, counted from 0. None stands for all."""

    at: int
    proposed: int | None = None
    accepted: int | None = None


@dataclass(frozen=True)
class Send:
    """`submit`, `update` or `close`: the engine gets all three as a request."""

    place: str
    do: str
    id: str
    prompt: tuple[int, ...] = (0,)
    max_tokens: int = 16
    resumable: bool = False
    priority: int = 0
    pooling: bool = False
    sampling: dict[str, Any] | None = None
    says: tuple[int, ...] = ()
    drafts: tuple[Draft, ...] = ()
    salt: str | None = None
    kv_load: int | None = None
    kv_load_sync: bool = False
    kv_save: bool = False
    kv_lookup_delay: int = 0
    grammar_delay: int = 0
    lora: str | None = None
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Cancel:
    id: str


@dataclass(frozen=True)
class Utility:
    method: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class KvDone:
    loaded: tuple[str, ...] = ()
    saved: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()


Arriving = Send | Cancel | Utility | KvDone


@dataclass(frozen=True)
class Step:
    times: int = 1
    during: tuple[Arriving, ...] = ()
    ready: bool = False


@dataclass(frozen=True)
class Load:
    prefix: str
    arrivals: tuple[Arrival, ...]


@dataclass(frozen=True)
class Drain:
    pass


@dataclass(frozen=True)
class Expect:
    finished: tuple[str, ...]


Line = Arriving | Step | Load | Drain | Expect


@dataclass(frozen=True)
class Model:
    vocab_size: int = 32000
    sliding_window: int | None = None
    mamba: bool = False
    wrong_draft_every: int | None = None
    reorder_batch_threshold: int | None = None
    kernel_block_size: int | None = None
    runner: str | None = None


@dataclass(frozen=True)
class Scenario:
    name: str
    """Where it came from, for messages."""
    script: tuple[Line, ...]
    title: str = ""
    vllm: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    model: Model = Model()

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
    def needs_connector(self) -> bool:
        asked = any(it.kv_load is not None or it.kv_save or it.kv_lookup_delay for it in self.sends())
        return asked or "kv_transfer_config" in self.engine
