"""For `--worker-cls`: write down what a live model receives, at each step, in the file that MODEL_INPUTS names."""

import json
import os

from vllm.forward_context import get_forward_context

from vllm_trace.engine.cpu.worker import CpuDeviceWorker


class WatchedWorker(CpuDeviceWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.model_runner.get_model().register_forward_pre_hook(self.note, with_kwargs=True)

    def note(self, model, args, kwargs):
        batch = next(iter(get_forward_context().attn_metadata.values()))
        slots = batch.stored_blocks * self.cache_config.block_size + batch.stored_offsets
        with open(os.environ["MODEL_INPUTS"], "a") as file:
            print(json.dumps([it.tolist() for it in (kwargs["input_ids"], kwargs["positions"], slots)]), file=file)
