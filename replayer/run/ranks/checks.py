"""Check data-parallel ranks together: their collectives, their waves, and the load balancer in front of them."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import RunState

if TYPE_CHECKING:
    from vllm_trace.engine.ranks.deployment import Deployment
    from vllm_trace.engine.ranks.rank import Rank

SAME_COLLECTIVES = Rule("stall", "All ranks enter the same collectives, in the same order")
ALL_COME = Rule("stall", "No rank waits in a collective that another never enters")
WAVES_END = Rule("stall", "The ranks end their wave once none has anything to run")
DUMMIES_AWAKE = Rule("lifetime", "No dummy batch runs while any memory is asleep")
HAS_A_COORDINATOR = Rule("ledger", "A rank writes to the coordinator only if there is one")
READY = Rule("stall", "The coordinator tells the ranks that it is ready")
NOTHING_RAISED = Rule("ledger", "The coordinator and the load balancer raise no exception")
ROUTED = Rule("lifetime", "A request, its later inputs and its abort go to the rank that it asked for or is on")
PASSED_ON = Rule("content", "The load balancer passes on each output and each reply of the ranks")
SPREAD = Rule("waste", "The load balancer spreads a burst evenly over idle ranks, and passes over a busier one")
COUNTS_ARE_TRUE = Rule(
    "metrics", "The load balancer learns the ranks' wave, and how many requests wait and run on each"
)
PUBLISHED = Rule("waste", "The coordinator publishes new counts within 0.3 s, and the same ones every few seconds")
BALANCER_FORGETS = Rule("ledger", "The load balancer keeps nothing of a request that has ended")

SECONDS_TO_PUBLISH, SECONDS_TO_REPEAT = 0.3, 6
"""vLLM's coordinator takes 0.1 s for each of two snapshots, and 5 s."""


class Lockstep:
    """Each finding is about one rank, and goes to that rank's state."""

    def __init__(self, ranks: Sequence["Rank"], states: Sequence[RunState]) -> None:
        self._ranks, self._states, self._collectives = ranks, states, ranks[0].collectives

    @property
    def places(self) -> str:
        return "; ".join(it.place for it in self._ranks)

    def _report(self, rule: Rule, rank: int, message: str) -> None:
        """It names the rank's own request, or else one that waits on another rank."""
        states = [self._states[rank], *self._states]
        request = next((request_id for it in states for request_id in it.lives.open), None)
        self._states[rank].report(rule, request, message)

    def check_a_dummy_batch(self, rank: int) -> None:
        if tags := self._states[rank].probe.asleep:
            self._states[rank].report(DUMMIES_AWAKE, None, f"it runs one with {' and '.join(sorted(tags))} asleep")

    def check_the_collectives(self) -> bool:
        """Returns False if the ranks can never go on."""
        if (collective := self._collectives.mismatched) is None:
            return True
        entries = (f"rank {rank} enters {it.words}" for rank, it in sorted(collective.entries.items()))
        self._report(SAME_COLLECTIVES, max(collective.entries), ", and ".join(entries))
        return False

    def report_who_waits(self) -> bool:
        """Call it when nothing more can happen. Returns whether any rank is left in a collective."""
        if waiting := sorted(self._collectives.awaited):
            self._report(ALL_COME, waiting[0], self.places)
        return bool(waiting)

    def check_an_endless_wave(self, turns: int) -> None:
        """Whether a request that waits could run is for its own rank's checks to say."""
        has_waiting = any(len(it.lives.open) > it.lives.num_idle and not it.probe.paused for it in self._states)
        if not (has_waiting or any(it.findings for it in self._states)):
            self._report(WAVES_END, 0, f"after {turns} turns in which no rank ran a request, {self.places}")


class Balancing:
    def __init__(self, deployment: "Deployment", states: Sequence[RunState]) -> None:
        assert deployment.balancer is not None
        self._deployment, self._balancer, self._ranks, self._states = (
            deployment,
            deployment.balancer,
            deployment.ranks,
            states,
        )
        self._burst: Counter[int] | None = Counter()
        """By rank, the requests since all were idle and known to be. None once anything else has happened."""
        self._loads: list[int] | None = None
        """By rank, the running requests, just after they were published with none waiting."""

    def on_other_traffic(self) -> None:
        self._burst = self._loads = None

    def on_fresh_counts(self) -> None:
        """At least a second has passed since the ranks reported them, and no queue is held."""
        self.check_what_is_published()
        waiting, running = zip(*(it.request_counts for it in self._ranks), strict=True)
        has_only_those = [len(it.lives.open) for it in self._states] == list(running)
        is_known = self._balancer.request_counts == [[0, it] for it in running]
        self._loads = list(running) if has_only_those and is_known and not any(waiting) else None

    def on_a_new_request(self, request_id: str, went_to: Collection[int], asked_for: int | None) -> None:
        loads, self._loads = self._loads, None
        if len(went_to) != 1 or asked_for not in (None, *went_to):
            message = f"it was sent to the ranks {sorted(went_to)}" + f", and asked for {asked_for}" * bool(asked_for)
            self._states[asked_for or 0].report(ROUTED.broken_as("a new request"), request_id, message)
        elif asked_for is not None:
            self._burst = None
        elif loads and loads[rank := min(went_to)] > min(loads) + 1:
            message = f"it gets the request, though the ranks are known to run {loads}"
            self._states[rank].report(SPREAD.broken_as("a busier rank"), request_id, message)
        elif self._burst is not None:
            self._burst.update(went_to)
            if max(counts := [self._burst[it.number] for it in self._ranks]) > min(counts) + 1:
                self._states[min(went_to)].report(SPREAD, request_id, f"with it, the ranks have got {counts} requests")

    def on_a_later_message(self, what: str, request_id: str, went_to: Collection[int], home: int) -> None:
        if home not in went_to:
            message = f"its {what} went to {f'rank {min(went_to)}' if went_to else 'no rank'}"
            self._states[home].report(ROUTED.broken_as(f"its {what}"), request_id, message)

    def check_what_is_published(self) -> None:
        """`SECONDS_TO_PUBLISH` after the ranks' last step."""
        published, true = self._deployment.published, [it.request_counts for it in self._ranks]
        is_judged = not any(it.findings or it.probe.paused for it in self._states)
        if is_judged and published and published[-1] != true:
            self._states[0].report(PUBLISHED, None, f"it has last published {published[-1]}, and the ranks have {true}")
        published[:-1] = []

    def on_quiet(self, sent: Counter[tuple[str, int, bool]], sessions: Collection[str]) -> None:
        """Every message has arrived, and the coordinator has had the time to publish.

        `sent` are the ranks' outputs, and `sessions` those whose input the client has not ended.
        """
        balancer, states = self._balancer, self._states
        if any(it.findings for it in states):
            return
        if not self._deployment.is_ready:
            states[0].report(READY, None, "it never does, and real ranks wait for that before they take any input")
        for rank, believed in zip(self._ranks, balancer.request_counts, strict=False):
            if believed != (true := rank.request_counts) and not states[rank.number].probe.paused:
                message = f"it has {true[0]} waiting and {true[1]} running, and is taken to have {believed}"
                states[rank.number].report(COUNTS_ARE_TRUE, None, message)
        if (repeated := len(self._deployment.published) - 1) > SECONDS_TO_REPEAT:
            message = f"it publishes the same counts {repeated} times in {SECONDS_TO_REPEAT} s"
            states[0].report(PUBLISHED.broken_as("too often"), None, message)
        if balancer.num_statistics != self._deployment.num_statistics:
            message = f"it has passed on {balancer.num_statistics} of {self._deployment.num_statistics} SchedulerStats"
            states[0].report(PASSED_ON.broken_as("statistics"), None, message)
        for request_id, *_ in (sent - Counter(balancer.received)) + (Counter(balancer.received) - sent):
            states[0].report(PASSED_ON, request_id, "the load balancer has lost or repeated one of its outputs")
        if any(it.probe.has_work or it.probe.paused for it in states):
            return
        if balancer.is_calling and not any(it.unanswered for it in states):
            states[0].report(PASSED_ON.broken_as("a call"), None, "every rank has answered a call that does not return")
        if (wave := balancer.wave) != (self._ranks[0].wave, False):
            message = f"the ranks are idle before wave {self._ranks[0].wave}, and it has wave {wave[0]}"
            states[0].report(COUNTS_ARE_TRUE.broken_as("the wave"), None, message + " under way" * wave[1])
        still_open = {request_id for it in states for request_id in it.lives.open}
        for state in states:
            for request_id, place in balancer.places_that_keep(state.lives.latest.keys() - still_open - {*sessions}):
                state.report(BALANCER_FORGETS, request_id, f"it is still in {place}")
        self._burst = None if still_open else Counter()
