"""Write a failing case as a scenario file, with a title that says how it fails and a comment on what it needs."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_trace.engine.provision.names import EngineName
from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.replayer.cases.records import CaseResult
from vllm_trace.replayer.failure import DEVICE_ASSERT, VALID_IDS
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.schema import Scenario
from vllm_trace.traces.scenario.writer import scenario_text


def headline(played: CaseResult) -> str:
    failure, finding = played.failure, played.first_finding
    if isinstance(failure, Raised):
        return failure.summary + (f", after a broken {finding.kind} check" if finding else "")
    if finding and finding.rule != VALID_IDS.words and played.signature and played.signature.exception == DEVICE_ASSERT:
        return f"The model gets an invalid token id, after a broken {finding.kind} check"
    return f"Broken rule: {finding.rule}" if finding else "Clean"


def reproducer(played: CaseResult, release: str | None, needs: Sequence[str], *, worker: bool) -> str:
    comments = [f"It needs {', '.join(needs)}."] * bool(needs) + ["Replay it with --no-worker."] * (not worker)
    return scenario_text(replace(played.scenario, title=headline(played), vllm=release), comments)


def release_of(name: EngineName | None, source: Trace | Scenario | None) -> str | None:
    """For a scenario's `vllm`, which can't name a checkout."""
    own = (source.vllm or "").partition("+")[0] if source else ""
    return name if isinstance(name, str) else own if own in TESTED else None
