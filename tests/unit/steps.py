"""Tell the checks and the drivers a short run, event by event, with no engine behind it.

Nothing here schedules. A test says what the tap emitted and what the probe reads, also where vLLM would never do so.
"""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from vllm_trace.engine.interface import KvGroup, Limits, RequestState
from vllm_trace.replayer.checks import all_checks
from vllm_trace.replayer.checks.content import Content
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.state.monitor import Monitor
from vllm_trace.replayer.state.run_state import RunState
from vllm_trace.traces import events as ev

BLOCK = 4
LIMITS = Limits(
    max_num_batched_tokens=16,
    max_num_seqs=2,
    max_model_len=12,
    vocab_size=100,
    num_blocks=8,
    num_speculative_tokens=0,
    most_in_flight=2,
    pipeline_stages=1,
    groups=(KvGroup(BLOCK, True, None),),
    pooling=False,
    autoregressive=True,
)


@dataclass
class Readings:
    """What `engine.probe.Probe` would read, as values that a test sets."""

    limits: Limits = LIMITS
    held: dict = field(default_factory=dict)
    """Each request's tokens."""
    status: dict = field(default_factory=dict)
    num_placeholders: dict = field(default_factory=dict)
    blocks: dict = field(default_factory=dict)
    also_queued: list = field(default_factory=list)
    wrong_ref_counts: dict = field(default_factory=dict)
    lost_blocks: int = 0
    in_the_worker: set = field(default_factory=set)
    cached_images: tuple = ()
    parts: dict = field(default_factory=dict)
    """What each prompt has besides tokens."""
    pins: dict = field(default_factory=dict)
    has_work: bool = True
    paused: bool = False
    has_cached_blocks: bool = False
    asleep: set = field(default_factory=set)
    state_groups: tuple = ()
    kept: dict = field(default_factory=dict)
    """The scheduler's containers."""
    grammars: dict = field(default_factory=dict)
    has_own_scheduler: bool = True
    """A test schedules as it likes, unless it says otherwise."""
    settings: dict = field(default_factory=dict)
    is_plain: bool = False
    lookahead: int = 0
    encoder_cache_size, encoder_budget, max_loras = 16, 64, 0
    is_predictable = must_deliver_kv = has_ec_connector = hides_states = False
    connector, connector_containers = SimpleNamespace(saved_later=frozenset()), dict
    worker = None
    is_made_up, loads_are_unordered = True, True
    token_budget = LIMITS.max_num_batched_tokens
    output_fields = frozenset()
    free_at_start, reserved = LIMITS.num_blocks - 1, 0
    has_loop, is_restored, worker_lives = True, False, False

    def setting(self, name):
        return self.settings.get(name)

    def state(self, request_id):
        if request_id not in self.held:
            return None
        counts = len(self.held[request_id]), 0, self.num_placeholders.get(request_id, 0)
        return RequestState(self.status.get(request_id, "RUNNING"), 0, *counts)

    def lengths(self, ids):
        return [len(self.held[it]) if it in self.held else None for it in ids]

    def placeholders(self, ids):
        return [self.num_placeholders.get(it, 0) for it in ids]

    def tokens(self, request_id):
        return list(self.held.get(request_id, ()))

    def inputs_besides_tokens(self, request_id):
        return []

    saves_every_state = False

    def images_in_the_worker(self):
        return self.cached_images

    def prompt_parts(self, request_id):
        return self.parts[request_id]

    def worker_lapses(self):
        return ()

    def worker_races(self):
        return {}

    def worker_holds(self, request_id):
        return request_id in self.in_the_worker

    def queues(self):
        return {"running": list(self.held), "waiting": self.also_queued}

    def running(self):
        return [it for it in self.held if self.status.get(it, "RUNNING") == "RUNNING"]

    def block_at(self, request_id, group, index):
        return dict(enumerate(self.blocks_of(request_id))).get(index)

    def containers(self):
        return self.kept

    def reference_grammar(self, submit):
        return self.grammars.get(submit.request_id)

    def blocks_of(self, request_id):
        return self.blocks.get(request_id, [])

    def tables(self, request_id):
        return [self.blocks_of(request_id)]

    def block_holders(self):
        return set(self.blocks)

    def ref_counts(self):
        claims = [block for blocks in self.blocks.values() for block in blocks]
        return [None, *(self.wrong_ref_counts.get(it, claims.count(it)) for it in range(1, self.limits.num_blocks))]

    @property
    def num_free_blocks(self):
        return self.ref_counts().count(0) - self.lost_blocks

    def on_logprobs(self, callback):
        self.hand_on_logprobs = callback

    def on_blocks_freed(self, callback):
        self.free = callback


@dataclass
class Row:
    """One request's part of a SchedulerOutput."""

    id: str
    start: int
    count: int
    blocks: tuple = ()
    new: bool = False
    drafts: tuple = ()


def submit(request_id, prompt=(1, 2, 3), *, in_step=False, **fields):
    return ev.Submit(request_id, list(prompt), ev.QUEUE, in_step, {"max_tokens": 4, **fields})


def schedule(*rows, finished=(), preempted=()):
    return ev.Schedule(
        req_ids=[it.id for it in rows],
        num_scheduled_tokens=[it.count for it in rows],
        num_computed_tokens=[it.start for it in rows],
        num_output_tokens=[0] * len(rows),
        block_ids=[[list(it.blocks)] if it.blocks else None for it in rows],
        draft_token_ids=[list(it.drafts) for it in rows] if any(it.drafts for it in rows) else None,
        new_req_ids=[it.id for it in rows if it.new],
        resumed_req_ids=[],
        finished_req_ids=list(finished),
        preempted_req_ids=list(preempted),
        fields={},
    )


def model_output(batch, *, loaded=(), saved=(), **sampled):
    return ev.ModelOutput(batch, list(sampled), list(sampled.values()), list(loaded), list(saved), {})


def output(request_id, tokens, reason=None):
    return ev.Output([request_id], [tokens], [reason], {})


class Steps:
    """A run under all the checks. Each method emits one event, and moves the readings as far as that event says."""

    def __init__(self, *observers, readings=(), **limits):
        self.probe = Readings(replace(LIMITS, **limits), **dict(readings))
        self.state = state = RunState(self.probe)
        self.observers = [make(state) for make in observers]
        self.monitor = Monitor(state, [*all_checks(state, Content(state), Ledger(state, range(0))), *self.observers])

    def emit(self, event):
        self.monitor.on_event(self.state.step + isinstance(event, ev.Schedule), event)

    def submit(self, request_id, prompt=(1, 2, 3), **fields):
        self.emit(submit(request_id, prompt, **fields))
        self.probe.held.setdefault(request_id, list(prompt))

    def abort(self, request_id):
        self.emit(ev.Abort([request_id], ev.QUEUE, False))
        self.drop(request_id)

    def drop(self, request_id):
        del self.probe.held[request_id]
        self.probe.blocks.pop(request_id, None)

    def schedule(self, *rows, **changes):
        """Returns the batch's number."""
        for row in (it for it in rows if it.blocks):
            self.probe.blocks.setdefault(row.id, []).extend(row.blocks)
        self.emit(ev.Turn(ev.LOOP))
        self.emit(schedule(*rows, **changes))
        return self.state.step

    def land(self, batch, **contents):
        self.emit(model_output(batch, **contents))

    def deliver(self, request_id, tokens, reason=None):
        self.probe.held.get(request_id, []).extend(tokens)
        self.emit(output(request_id, tokens, reason))

    def answer(self, name, request_id, *args, value=None):
        self.emit(ev.Answer(name, request_id, {"args": list(args), "value": value}))

    def step(self, row, token, reason=None):
        """A whole step of one request, which gets the token that was sampled for it."""
        self.land(self.schedule(row), **{row.id: [token]})
        self.deliver(row.id, [token], reason)
        self.monitor.at_rest()

    def prefill(self, request_id, prompt=(1, 2, 3), blocks=(1,), token=7, **fields):
        self.submit(request_id, prompt, **fields)
        self.step(Row(request_id, 0, len(prompt), blocks, new=True), token)

    def idle(self, turns):
        for _ in range(turns):
            self.land(self.schedule())
            self.monitor.at_rest()

    def broken(self):
        """Come to rest, and return each finding's rule with the request that it names."""
        self.monitor.at_rest()
        return [(it.rule, it.form, it.request) for it in self.state.findings]


def only(rule, request_id, form=""):
    return [(rule.words, form, request_id)]
