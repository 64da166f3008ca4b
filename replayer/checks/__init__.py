"""The rules that every step must keep. A check judges an effect, never a mere race, and knows no release or bug."""

from vllm_trace.replayer.checks.bounds import Bounds
from vllm_trace.replayer.checks.caching import caching_checks
from vllm_trace.replayer.checks.content import Content
from vllm_trace.replayer.checks.held_blocks import HeldBlocks
from vllm_trace.replayer.checks.heuristics import Heuristics
from vllm_trace.replayer.checks.leaks import Leaks
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.checks.lifetime import Lifetime
from vllm_trace.replayer.checks.mamba import MambaStates
from vllm_trace.replayer.checks.model_input import ModelInputs
from vllm_trace.replayer.checks.stall import Stall
from vllm_trace.replayer.checks.turns import Admission, Turns
from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.state.run_state import Observer, RunState


def all_checks(state: RunState, content: Content, ledger: Ledger) -> list[Observer]:
    """Causes come before their effects, since the first finding of a step names the failure."""
    causes = [Lifetime(state), *(check(state) for feature in FEATURES for check in feature.observers)]
    blocks = [HeldBlocks(state), *([MambaStates(state)] if state.probe.state_groups else [])]
    progress = [Stall(state), Turns(state), Admission(state), Leaks(state), *caching_checks(state)]
    return [*causes, Bounds(state), ModelInputs(state), content, *blocks, ledger, *progress, Heuristics(state)]
