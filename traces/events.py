"""Everything that crosses an EngineCore's boundary, as typed records in one total order.

The tap imports this module inside a live server, so it needs only the standard library.
A field's name is also its Arrow column (`columns.py`), and its position is its place in a spool frame.
Changing either one, or a record's name, takes a new `FORMAT`.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple, get_args

FORMAT = 2

Fields = dict[str, Any]
"""What has no column of its own, as JSON data. docs/format.md describes the tagged values."""

# How an action reached the engine.
QUEUE = "queue"  # EngineCoreProc's input queue
ABORTS = "aborts"  # its second queue, which is emptied just before a model output is applied
DIRECT = "direct"  # a method call on the EngineCore

LOOP = "loop"
"""A turn of EngineCoreProc's busy loop. Other turns carry the name of the method that was called."""
OWN_STEP = "step_fn"
"""Never recorded. A driver asks with it for the step method that the engine has chosen for its settings."""


class Start(NamedTuple):
    """The engine as it stood after start-up."""

    fields: Fields


class Submit(NamedTuple):
    """A new request, a streaming update or the end of a streaming input."""

    request_id: str
    prompt_token_ids: list[int] | None
    via: str
    in_step: bool
    fields: Fields


class Abort(NamedTuple):
    req_ids: list[str]
    via: str
    in_step: bool


class Call(NamedTuple):
    """A utility call that bears on scheduling, or a chore of the busy loop."""

    name: str
    via: str
    fields: Fields


class Turn(NamedTuple):
    """The engine is asked to step. It may schedule a batch, apply an earlier one, both or neither."""

    via: str


class Schedule(NamedTuple):
    """A SchedulerOutput. The first five lists and the drafts have one entry for each scheduled request."""

    req_ids: list[str]
    num_scheduled_tokens: list[int]
    num_computed_tokens: list[int]
    num_output_tokens: list[int]
    block_ids: list[list[list[int]] | None]
    draft_token_ids: list[list[int]] | None
    new_req_ids: list[str]
    resumed_req_ids: list[str]
    finished_req_ids: list[str]
    preempted_req_ids: list[str]
    fields: Fields


class Rewrite(NamedTuple):
    """The scheduler filled real drafts into a SchedulerOutput that it had already returned."""

    batch: int
    req_ids: list[str]
    draft_token_ids: list[list[int]]


class ModelOutput(NamedTuple):
    """The ModelRunnerOutput of step `batch`, just before the scheduler applies it."""

    batch: int
    req_ids: list[str]
    token_ids: list[list[int]]
    finished_recving: list[str]
    finished_sending: list[str]
    fields: Fields

    def sampled(self) -> dict[str, list[int]]:
        """The tokens that the scheduler will find for each request."""
        rows = self.fields.get("req_id_to_index")
        if rows is None:
            return dict(zip(self.req_ids, self.token_ids, strict=False))
        return {req_id: self.token_ids[row] for req_id, row in rows.items() if row < len(self.token_ids)}


class Drafts(NamedTuple):
    req_ids: list[str]
    draft_token_ids: list[list[int]]


class Answer(NamedTuple):
    """What the outside world told the engine. `fields` may hold args, value, raised, edits and effects."""

    name: str
    request_id: str | None
    fields: Fields


class Output(NamedTuple):
    """An EngineCoreOutputs on its way to the frontend."""

    req_ids: list[str]
    token_ids: list[list[int]]
    finish_reasons: list[str | None]
    fields: Fields


class Reply(NamedTuple):
    """How a `Call` ended. `message` is set if it raised."""

    name: str
    message: str | None


class Note(NamedTuple):
    """Something worth knowing that doesn't reach the scheduler. Replay passes over it."""

    name: str
    request_id: str | None
    fields: Fields


class Crash(NamedTuple):
    """The exception that ended the engine. `name` is its type; `fields` holds its place and traceback."""

    name: str
    message: str
    request_id: str | None
    fields: Fields


class Gap(NamedTuple):
    """The recording is incomplete from here to the next `Resume`."""

    message: str


class Resume(NamedTuple):
    """The events go on from a checkpoint. A reader makes this up, and follows it with what the checkpoint inherits."""


class End(NamedTuple):
    """The engine was shut down."""


Action = Submit | Abort | Call
_OfAStep = Turn | Schedule | Rewrite | ModelOutput | Drafts | Answer | Output
_OfTheRecording = Start | Note | Gap | Resume | End
Event = Action | Reply | _OfAStep | Crash | _OfTheRecording

KINDS: dict[str, type[Event]] = {re.sub(r"\B([A-Z])", r"_\1", it.__name__).lower(): it for it in get_args(Event)}
"""By the value of a trace's `kind` column, which is the record's name in snake case."""
KIND_OF = {cls: kind for kind, cls in KINDS.items()}

# The names of the answers that are used in more than one top-level folder.
WALK_ORDER = "scheduler.walk_order"
LOOKUP = "connector.get_num_new_matched_tokens"
ALLOCATED = "connector.update_state_after_alloc"
REQUEST_FINISHED = "connector.request_finished"
CONNECTOR_OUTPUT = "connector.update_connector_output"
EC_CONNECTOR = "ec_connector"
"""A key of the header, and the prefix of that connector's answers."""
COPIED = "connector.copied"
"""Before each model output of a scenario with a real connector: the copies of KV since the last forward pass."""
GRAMMAR_READY = "grammar.ready"
GRAMMAR_ACCEPT = "grammar.accept_tokens"
GRAMMAR_VALIDATE = "grammar.validate_tokens"
GRAMMAR_TERMINATED = "grammar.is_terminated"
GRAMMAR_ROLLBACK = "grammar.rollback"
PREFILL_HOLD = "data_parallel.prefill_hold"
MAY_RESUME = "data_parallel.may_resume"

PACKED_LOGPROBS = "packed_logprobs"
"""In an output's `fields`, the logprobs of all its requests."""

DP_TURN = "dp_turn"
"""The note of a data-parallel rank after each forward pass or dummy batch. Its `value` is the wave and the turn."""

OPTIONAL = (PREFILL_HOLD, MAY_RESUME, PACKED_LOGPROBS, DP_TURN)
"""Not every trace holds these. The header's `records` lists those that were looked for."""

LENGTHS = "lengths"
"""In the `edits` of a request: by attribute, how long it was left by a connector that cut it."""

UNCOMPARED = "uncompared"
"""In `fields`, holds the parts of an output that a replay doesn't rebuild."""

REWRITTEN = "rewritten_batch"
"""In `fields`, holds a SchedulerOutput's counts if a worker that shares the object changed them."""

RANK_REPORT = "rank_report"
"""The note for what one rank's connector reported, before the ranks' reports were merged."""

BLOCK_HASHES = "block_hashes"
"""The note for a request's `hashes` from number `first` on, in hex, where a replay can't compute them."""

AT_CHECKPOINT = "at_checkpoint"
"""In a checkpoint's header: `waiting_calls`, `sleeping_tags`, and which `block_hashes` are noted from here on."""
SALTED_HASHES = "salted"
ALL_HASHES = "all"

HAS_REPLAY_TIMES = "has_replay_times"
"""In the header of a saved replay, whose `time_us` says nothing about the run that it replayed."""

START_DP_WAVE, ENGINES_RUNNING = "start_dp_wave", "engines_running"
"""The notes of a data-parallel rank for the coordinator's wake-up, and for the start or the end of a wave."""

CLIENT_ENDED, FRONTEND_RAISED = "frontend.ended", "frontend.raised"
"""The notes of the Python frontend. They come a little after the events that led to them."""
FINISHED, DISCONNECTED, ABORTED = "finished", "disconnected", "aborted"
"""`how` a request ended there: with its last output or a stop string, by its client, or by the server."""

REJECTED = "rejected"
"""The note for a request that failed preprocessing, and so never reached the scheduler."""


INHERITED = "inherited_tokens"
"""In the `fields` of a submit that stands for a request at a checkpoint: so much of its prompt is its own output."""
INHERITED_IDLE = "inherited_idle"
"""Likewise, for a streaming session that waits for its next update."""


class Stamped(NamedTuple):
    """An event with its place in the run."""

    step: int
    """How many SchedulerOutputs had been made, this event included."""
    time_us: int
    """Microseconds since the engine started."""
    event: Event


class Checkpoint(NamedTuple):
    """An engine at rest, after so many steps."""

    step: int
    time_us: int
    header: Fields
    inherited: list[Stamped]
    """Events that would lead to its requests, transfers and batches in flight. Any code can be given those."""
    state: bytes
    """The scheduler's objects, which only the recorded code can restore."""


def is_entry(event: Event) -> bool:
    """Whether the engine was at rest before this event."""
    if isinstance(event, Submit | Abort):
        return not event.in_step
    return isinstance(event, Call | Turn)


def step_of(event: Event, steps_made: int) -> int:
    """The step that an event is shown with: an action between two steps leads to the later one."""
    return steps_made + 1 if is_entry(event) else steps_made


def vocab_size_of(header: Fields) -> int:
    """Older traces have it only in the model's config."""
    model = header["config"]["fields"]["model_config"]["fields"]
    sections = [(model.get(name) or {}).get("fields", {}) for name in ("model_arch_config", "hf_text_config")]
    return int(next(it["vocab_size"] for it in (header, *sections) if "vocab_size" in it))
