"""The result of `trace replay A B`: each engine's own replay, and what only the two recordings together show."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_trace.replayer.failure import Finding, Rule
from vllm_trace.replayer.results import EXIT_CODES, JsonReport, Outcome, Result
from vllm_trace.traces.hand_overs import HandOver

SAME_PROMPT = Rule("content", "A request loads the KV of a request with the same prompt")


@dataclass(frozen=True)
class Joined(JsonReport):
    outcome: Outcome
    reason: str
    hand_overs: int
    findings: tuple[Finding, ...]
    """Those of the join. Each is at a step of the engine that loaded."""
    runs: tuple[Result, ...]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]


def joined(runs: Sequence[Result], hand_overs: Sequence[HandOver], names: Sequence[str]) -> Joined:
    findings = tuple(_wrong_prompt(it, names) for it in hand_overs if it.first_difference is not None)
    counted = f"{len(hand_overs):,} hand-over{'s' * (len(hand_overs) != 1)}"
    by_outcome = {it.outcome: name for name, it in zip(names, runs, strict=True)}
    outcome: Outcome
    if findings:
        outcome, reason = "failed", f"Of {counted}, {len(findings):,} brought another prompt's KV."
    elif "failed" in by_outcome:
        outcome, reason = "failed", f"The replay of {by_outcome['failed']} fails."
    elif "unknown" in by_outcome:
        outcome, reason = "unknown", f"The replay of {by_outcome['unknown']} can't be judged."
    else:
        outcome, reason = "clean", f"Both replays are clean, and the prompts agree in {counted}."
    return Joined(outcome, reason, len(hand_overs), findings, tuple(runs))


def _wrong_prompt(it: HandOver, names: Sequence[str]) -> Finding:
    message = f"it loads the KV of {it.source.id!r}, whose prompt differs from position {it.first_difference} on"
    step, engine = it.target.load_ended or 0, names[it.target.side]
    return Finding(SAME_PROMPT.kind, SAME_PROMPT.words, step, it.target.id, message, (it.source.id,), engine=engine)
