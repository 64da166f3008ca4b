"""Report what the model runner has failed to do for the parts around it. `engine/worker/duties/` finds that."""

from vllm_trace.engine.interface import Duty
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.state.run_state import Observer, RunState

RULES = {
    Duty.CONNECTOR: Rule("order", "A step calls the worker's connector once and in order, and returns its report"),
    Duty.DRAFTER: Rule("mirror", "The drafter is told of each request's start and end, and gets its CUDA graphs"),
    Duty.DRAFT_COUNTS: Rule("metrics", "The worker reports as many verified drafts as the model computed"),
    Duty.DUMMY_BATCH: Rule("mirror", "A dummy batch agrees with itself, and has the size and the graph that are due"),
    Duty.DUMMY_ADAPTERS: Rule("content", "Dummy LoRA adapters serve all dummy batches, and no others"),
    Duty.GRAPHS: Rule("waste", "A runner that is configured for CUDA graphs captures some"),
    Duty.GRAPH_ADAPTERS: Rule("content", "A batch with LoRA adapters runs only in a graph that was captured with some"),
    Duty.POOLS: Rule("lifetime", "The weights and the runner's state are allocated in their own memory pools"),
    Duty.RECEIVES: Rule("waste", "A pipeline stage receives sampled tokens only once its own forward pass is over"),
}


class Duties(Observer):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._seen = 0

    def on_rest(self, *, crashed: bool) -> None:
        lapses = self.state.probe.worker_lapses()
        for it in lapses[self._seen :]:
            self.state.report(RULES[it.duty].broken_as(it.form), None, it.message, step=max(it.batch, 1))
        self._seen = len(lapses)
