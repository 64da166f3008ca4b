"""What the tool and an engine's process tell each other about machine-made scenarios."""

from dataclasses import dataclass, replace

from vllm_trace.replayer.checks.content import VALID_IDS
from vllm_trace.replayer.protocol import RemoteCall, Run
from vllm_trace.replayer.results import Failure, Finding, Signature
from vllm_trace.traces.scenario.schema import Scenario

DEVICE_ASSERT = ("device-side assert", None)


def signature_of(run: Run) -> Signature:
    """An invalid token id counts as the crash that it is on a GPU. Else shrinking would keep only what led to it."""
    is_fatal = run.raised is None and any(it.rule == VALID_IDS.words for it in run.findings)
    return replace(run.signature, exception=DEVICE_ASSERT) if is_fatal else run.signature


@dataclass(frozen=True)
class PlayOptions:
    """How to play one."""

    worker: bool = False
    lenient: bool = False
    triton: str | None = None


@dataclass(frozen=True)
class CaseResult:
    scenario: Scenario
    """Less what was unlawful, had no effect, or came after the engine's end."""
    signature: Signature | None = None
    """None if it is clean, or can't be run."""
    failure: Failure | None = None
    findings: tuple[Finding, ...] = ()
    steps: int = 0
    states: frozenset[int] = frozenset()
    is_short_of_blocks: bool = False
    is_chunked: bool = False
    obstacle: str | None = None
    is_refused: bool = False
    """The obstacle is a combination of features that this vLLM, or the replayed worker, doesn't offer."""
    needs_triton: bool = False
    calls: tuple[tuple[str, str | None], ...] = ()
    """Each utility call's name, and its error if it raised."""
    runner: str | None = None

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


def playing(function: str, *arguments: object) -> RemoteCall:
    """One of the functions of `playing.py`."""
    return RemoteCall(f"vllm_trace.replayer.cases.playing:{function}", arguments)
