"""Tokens that belong to no request: the padding of a batch for a CUDA graph, and an idle rank's dummy batches."""

import random
from collections.abc import Sequence
from itertools import compress

from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.base import Feature
from vllm_trace.replayer.state.batches import Batch
from vllm_trace.replayer.state.run_state import Observer
from vllm_trace.traces import calls
from vllm_trace.traces import events as ev
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_model
from vllm_trace.traces.scenario.removers import no_actions, no_settings

NO_STRAY_KV = Rule("content", "A token that belongs to no request writes no KV")
FITS_ITS_GRAPH = Rule("mirror", "A CUDA graph that was captured for decodes runs only decodes of its shape")
USES_ITS_GRAPH = Rule("waste", "A batch of decodes runs as a CUDA graph if one that fits it was captured")
WELL_FORMED = Rule("mirror", "The attention metadata agrees with itself, and a padded row has no tokens")


class _Padding(Observer):
    def on_model_input(self, batch: Batch) -> None:
        given = batch.given
        assert given is not None
        for source, slots in given.stray_slots.items():
            message = f"{source} writes to the slots {slots[:8]}, seen with batch {batch.step}"
            self.state.report(NO_STRAY_KV.broken_as(source), None, message, step=batch.step)
        for name, fault in given.metadata_faults.items():
            self.state.report(WELL_FORMED.broken_as(name), None, f"{name} {fault}", step=batch.step)
        for request_id in compress(given.req_ids, given.is_prefilling):
            if (own := batch.rows.get(request_id)) and own.start >= own.context.sent:
                message = f"is_prefilling is set for its row in batch {batch.step}, which is a decode"
                self.state.report(WELL_FORMED.broken_as("is_prefilling"), request_id, message, step=batch.step)
        is_eager = given.fits_a_graph and given.graph_query_len is None and self.state.probe.is_predictable
        if is_eager and all(row.start >= row.context.sent for row in batch.rows.values()):
            self.state.report(USES_ITS_GRAPH, None, f"batch {batch.step} runs eagerly", step=batch.step)
        for request_id, row in batch.rows.items() if given.graph_query_len else ():
            # A prompt's last token may pass for a decode.
            if (chunk := row.count - len(row.drafts)) > 1 and not given.picks_graphs_by_shape:
                message = f"batch {batch.step} runs in such a graph, with {chunk} tokens of its prompt"
                self.state.report(FITS_ITS_GRAPH.broken_as("a prefill"), request_id, message, step=batch.step)
            elif row.count != given.graph_query_len:
                message = (
                    f"it has {row.count} tokens in batch {batch.step}, and the graph {given.graph_query_len} a row"
                )
                self.state.report(FITS_ITS_GRAPH.broken_as("another shape"), request_id, message, step=batch.step)


class Padding(Feature):
    name, share = "padding", 0.1
    observers, files = (_Padding,), ("cudagraph", "cuda_graph")
    ingredients = {
        "CUDA graphs": no_settings("enforce_eager", "compilation_config"),
        "a dummy batch": no_actions(lambda it: isinstance(it, s.Utility) and it.method == calls.DUMMY_BATCH),
        "the runner's warm-up": lambda it: with_model(it, warms_up=False),
    }

    def generate_settings(self, rng: random.Random) -> ev.Fields:
        sizes = rng.choice([[4], [2, 8], [1, 4, 16], [20]])
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
        return {"enforce_eager": False, "compilation_config": graphs} if rng.random() < 0.8 else {}

    def action_weight(self, submits: Sequence[s.Send]) -> float:
        return 0.5 * bool(submits)

    def generate_action(self, rng: random.Random, submits: Sequence[s.Send], engine: s.Scenario) -> s.Arriving:
        return s.Utility(calls.DUMMY_BATCH)
