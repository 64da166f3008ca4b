"""For `worker_cls`: the device reports a fault while the sixth batch is copied from it."""

from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_trace.engine.cpu.worker import CpuDeviceWorker


class LostCopy(AsyncModelRunnerOutput):
    def get_output(self):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def get_kv_connector_output(self):
        return None


class FaultyWorker(CpuDeviceWorker):
    batches = 0

    def sample_tokens(self, *args, **kwargs):
        output = super().sample_tokens(*args, **kwargs)
        self.batches += isinstance(output, AsyncModelRunnerOutput)
        return LostCopy() if self.batches == 6 else output
