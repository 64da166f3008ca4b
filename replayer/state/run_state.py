"""What is known about a run so far, and the hooks through which checks and other observers follow it."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from vllm_trace.replayer.failure import Finding, Rule
from vllm_trace.replayer.state.batches import Batch, Batches
from vllm_trace.replayer.state.transfers import Direction, Transfer, Transfers
from vllm_trace.traces import events as ev
from vllm_trace.traces.requests import Delivery, Life, Lives

if TYPE_CHECKING:
    from vllm_trace.engine.probe import Probe

FINISHED = "FINISHED"
_MOST_FINDINGS = 200


class RequestProgress(NamedTuple):
    """How far a request had got when an action, or the report of a KV transfer, reached it."""

    status: str
    delivered: int
    in_flight: int
    """How many batches with the request in them have been scheduled and have not returned."""
    sampling: int
    """How many of those batches will bring it a token. The others only compute a chunk of its prompt."""

    def __str__(self) -> str:
        tokens = f"{self.delivered} token{'s' * (self.delivered != 1)}"
        batches = f"{self.in_flight} batch{'es' * (self.in_flight != 1)}"
        chunks = f", {self.in_flight - self.sampling} of them mid-prefill" * (self.sampling != self.in_flight)
        return f"{self.status}, {tokens} delivered, {batches} in flight{chunks}"


class RunState:
    def __init__(self, probe: "Probe", steps_before: int = 0, baseline_fields: Collection[str] = ()) -> None:
        self.probe = probe
        self.added_fields = probe.output_fields.difference(baseline_fields or probe.output_fields)
        """The fields that a patch has added to vLLM's outputs."""
        self.limits = probe.limits
        self.lives = Lives()
        self.batches = Batches(probe)
        self.transfers = Transfers([group.block_size for group in probe.limits.groups])
        self.step = steps_before
        self.inherited: set[str] = set()
        """The ids that a checkpoint brought."""
        self.tokens_scheduled = 0
        self.turns = 0
        self.quiet_turns = 0
        """Turns in a row in which nothing came in, nothing was scheduled and nothing went out."""
        self.spins_until_a_transfer_ends = False
        """The engine does the same work again and again, while a transfer between engines holds blocks."""
        self.may_end_early: set[str] = set()
        """Requests whose grammar or KV load has failed."""
        self.unanswered: list[ev.Call] = []
        """The utility calls that have no reply yet, oldest first."""
        self.findings: list[Finding] = []
        self.warnings: list[Finding] = []
        self.caveats: list[str] = []
        """Reasons why a clean run proves nothing."""
        self._reported: set[tuple[Rule, str | None]] = set()

    @property
    def waits_for_the_peer(self) -> bool:
        """A transfer between the two engines is pending, and the scheduler holds its request."""
        return self.transfers.sees_the_peer and any(it in self.probe.held for _, it in self.transfers.pending)

    def progress_of(self, request_id: str) -> RequestProgress | None:
        """Whether a finished request is gone or still held is the engine's own business."""
        track, request = self.batches.tracks.get(request_id), self.probe.state(request_id)
        if track is None:
            return None
        status = FINISHED if request is None or request.finished else request.common_status
        rows = self.batches.rows_in_flight(track)
        return RequestProgress(status, track.life.delivered, len(rows), sum(row.samples for row in rows))

    def report(
        self, rule: Rule, request: str | None, message: str, *, step: int = 0, others: tuple[str, ...] = ()
    ) -> None:
        """A rule is reported once for each request: what follows from a fault is no news."""
        into = self.warnings if rule.kind == "warning" else self.findings
        if (rule, request) not in self._reported and len(into) < _MOST_FINDINGS:
            self._reported.add((rule, request))
            into.append(Finding(rule.kind, rule.words, step or max(self.step, 1), request, message, others, rule.form))

    def report_at_the_end(self, rule: Rule, request: str | None, message: str) -> None:
        """For a harm that only grows with time. A scenario's end is final, but a server's recording just stops."""
        self.report(rule if self.probe.is_made_up else rule._replace(kind="warning"), request, message)

    def caveat(self, text: str) -> None:
        if text not in self.caveats:
            self.caveats.append(text)


class Observer:
    """Override the hooks that matter. Hooks on inputs run before vLLM acts on them."""

    def __init__(self, state: RunState) -> None:
        self.state = state

    def on_event(self, event: ev.Event) -> None:
        """Any event, before the run's state is updated with it."""

    def on_answer(self, event: ev.Answer, life: Life | None) -> None:
        """The outside world has answered, about this request. It comes after every observer's `on_event`."""

    def on_input(self, what: str, request_id: str, progress: RequestProgress | None, step: int) -> None:
        """An action or a transfer's report reaches a request. `what` is submit, update, close, abort, load or save."""

    def on_schedule(self, batch: Batch) -> None:
        """A SchedulerOutput was made."""

    def on_model_input(self, batch: Batch) -> None:
        """The replayed worker has run the model on this batch."""

    def on_model_output(self, batch: Batch, event: ev.ModelOutput) -> None:
        """A model output is about to be applied."""

    def on_delivery(self, deliveries: list[Delivery], batch: Batch | None) -> None:
        """Tokens went to the frontend, after this batch landed. Routine deliveries are left out: see `Monitor`."""

    def on_transfer_start(self, transfer: Transfer) -> None:
        """The connector took on a load or a save."""

    def on_transfer_report(self, direction: Direction, request_id: str, transfer: Transfer | None) -> None:
        """The connector says that a transfer is over. `transfer` is None if none was pending."""

    def on_blocks_freed(self, blocks: list[int]) -> None:
        """These blocks lost their last reference."""

    def on_copy(self, source: int, target: int) -> None:
        """A real connector has copied a block. A number below 0 is a page of host memory."""

    def on_saving(self, pairs: Sequence[Sequence[int]]) -> None:
        """These blocks are being copied to these pages while the next batch runs."""

    def on_copy_from(self, peer: Self, source: int, target: int) -> None:
        """A block of the other engine has been copied to one of ours. `peer` is this observer's like over there."""

    def on_cache_discarded(self) -> None:
        """The KV cache's memory has gone to sleep, and what it held is lost."""

    def on_rest(self, *, crashed: bool) -> None:
        """The engine is at rest, or dead."""

    def on_exception(self, error: BaseException | None) -> None:
        """vLLM has raised this, and its frames are still there to be looked at."""

    def on_end(self) -> None:
        """The run is over, perhaps with batches in flight."""

    def on_retire(self, life: Life) -> None:
        """Nothing is in flight for this finished request."""
