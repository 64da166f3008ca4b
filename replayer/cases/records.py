"""What the tool and an engine's process tell each other about cases, which are machine-made scenarios."""

from dataclasses import dataclass, replace

from vllm_trace.replayer.failure import Failure, Finding, Signature
from vllm_trace.replayer.protocol import Run
from vllm_trace.traces.errors import Obstacle
from vllm_trace.traces.scenario.schema import Scenario

PLAY, PLAY_ALL, REPLAY = (f"replayer.cases.playing:{name}" for name in ("play", "play_all", "replay"))
"""For `Engine.call`."""


@dataclass(frozen=True)
class PlayOptions:
    worker: bool = False
    lenient: bool = False
    """Let in an id that is still in use, and reports of transfers that were never started."""
    step_seconds: float | None = None
    """The CPU time after which a step counts as hung, if not the usual."""


@dataclass(frozen=True)
class CaseResult:
    scenario: Scenario
    """As it was played: without what no frontend would do, had no effect, or came after the engine's end."""
    signature: Signature | None = None
    """None if it is clean, or can't be run."""
    failure: Failure | None = None
    findings: tuple[Finding, ...] = ()
    steps: int = 0
    states: frozenset[int] = frozenset()
    is_short_of_blocks: bool = False
    is_chunked: bool = False
    obstacle: Obstacle | None = None
    calls: tuple[tuple[str, str | None], ...] = ()
    """Each utility call's name, and its error if it raised."""
    lines: frozenset[int] = frozenset()
    """As in `Run`."""
    features: frozenset[str] = frozenset()
    """As in `Behaviour`."""
    tokens_scheduled: int = 0
    blocks_copied: int = 0
    """By a real connector."""

    @classmethod
    def of(cls, scenario: Scenario, run: Run) -> "CaseResult":
        if run.obstacle is not None:
            return cls(scenario, steps=run.steps, obstacle=run.obstacle)
        calls = tuple((name, it.error) for (name, _), it in run.behaviour.calls.items() if it.answered)
        signature = Signature.of(run.failure, run.findings, on_a_gpu=True) if run.failure else None
        result = cls(scenario, signature, run.failure, run.findings, run.steps)
        return replace(result, calls=calls, lines=run.lines, features=run.behaviour.features)

    @property
    def first_finding(self) -> Finding | None:
        return next(iter(self.findings), None)


@dataclass(frozen=True)
class ShrunkCase:
    """A failure that has been shrunk, and has failed again in an ordinary replay."""

    played: CaseResult
    needs: tuple[str, ...]
    not_needed: tuple[str, ...]
    only_without_the_worker: bool
    """With the worker, which a replay has by default, the scenario ends in another way."""
    tries: int
    fails_with_less: frozenset[Signature] = frozenset()
    """The other ways in which it fails without one of the ingredients that it needs."""
