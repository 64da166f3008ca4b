"""Shrink a case in the engine's process, and keep it failing at the same statement."""

from vllm_trace.replayer.cases.playing import play, replay
from vllm_trace.replayer.cases.records import CaseResult, PlayOptions, ShrunkCase
from vllm_trace.replayer.shrink.shrinker import Shrinker
from vllm_trace.replayer.triage.place import Place


def shrink_at(place: Place, failing: CaseResult, rules: PlayOptions) -> ShrunkCase | None:
    """None if an ordinary replay of the result does not fail there."""
    shrinker = Shrinker(failing, rules, lambda scenarios, how: (play(it, how) for it in scenarios), replay)
    shrinker.approves = lambda played: place.has(played.failure)
    shrunk = shrinker.minimize()
    return shrunk if shrunk and place.has(shrunk.played.failure) else None
