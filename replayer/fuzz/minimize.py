"""Shrink a case that a search has found, all inside the engine's process, which spares a round trip for each try."""

from vllm_trace.replayer.cases.playing import play, replay
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.shrink.shrinker import Shrinker


def minimize(failing: CaseResult, rules: PlayOptions) -> ShrunkCase | None:
    return Shrinker(failing, rules, lambda scenarios, how: (play(it, how) for it in scenarios), replay).minimize()
