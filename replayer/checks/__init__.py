"""The rules that every step must keep. A check judges an effect, never a mere race, and knows no release or bug."""

from vllm_trace.replayer.checks.bounds import Bounds, Settings
from vllm_trace.replayer.checks.connectors import connector_checks
from vllm_trace.replayer.checks.content import Content
from vllm_trace.replayer.checks.held_blocks import HeldBlocks
from vllm_trace.replayer.checks.heuristics import Heuristics
from vllm_trace.replayer.checks.leaks import Leaks
from vllm_trace.replayer.checks.ledger import Ledger
from vllm_trace.replayer.checks.lifetime import Lifetime
from vllm_trace.replayer.checks.mamba import MambaStates, Zeroing
from vllm_trace.replayer.checks.metrics import Metrics
from vllm_trace.replayer.checks.stall import Stall
from vllm_trace.replayer.checks.turns import Admission, Turns, Victims
from vllm_trace.replayer.checks.waste import waste_checks
from vllm_trace.replayer.checks.worker.duties import Duties
from vllm_trace.replayer.checks.worker.model_input import ModelInputs
from vllm_trace.replayer.checks.worker.order import Order
from vllm_trace.replayer.checks.worker.prompts import Prompts
from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.state.run_state import Observer, RunState


def all_checks(state: RunState, content: Content, ledger: Ledger) -> list[Observer]:
    """Causes come before their effects, since the first finding of a step names the failure."""
    causes = [Lifetime(state), *(check(state) for feature in FEATURES for check in feature.observers)]
    blocks = [HeldBlocks(state), *([MambaStates(state), Zeroing(state)] if state.probe.state_groups else [])]
    progress = [Stall(state), Turns(state), Admission(state), Leaks(state), *waste_checks(state)]
    if state.probe.is_predictable:
        progress += [Settings(state), Victims(state), *([Metrics(state)] if state.probe.collects_stats else [])]
    progress += connector_checks(state)
    worker = [Order(state), ModelInputs(state), Prompts(state), Duties(state)]
    return [*causes, Bounds(state), *worker, content, *blocks, ledger, *progress, Heuristics(state)]
