"""One run of the check, in a process of its own: `python -m carried.run MODE FOLDER`. It writes FOLDER/result.json."""

import json
import os
import pickle
import sys
from pathlib import Path

import torch

from carried import kernels
from carried.syncs import SyncWatch
from vllm_trace.recorder import plugin, settings
from vllm_trace.recorder.ring import Ring


def main(mode, folder):
    """`mode` is unrecorded, recorded, or planted: recorded by a tap that waits for the device."""
    if mode != "unrecorded":
        os.environ[settings.DIRECTORY] = str(folder / "trace")
        os.environ[settings.PACKER] = json.dumps([sys.executable, sys.path])
        plugin.register()
    from vllm.platforms import current_platform

    device_type = current_platform.device_type
    if device_type == "cpu":
        stand_in_for_the_gpu()
    launches = kernels.note_launches() if device_type == "cpu" else []
    check_views_of_host_memory(current_platform)
    watch = SyncWatch(device_type)
    if mode == "planted":
        plant_a_sync(device_type)
    from carried import model, traffic, worker

    model.write_models(folder / "target", folder / "draft")
    core = traffic.build_engine(folder / "target", folder / "draft")
    with watch.watching(lambda: worker.NativeOpsWorker.batches_launched):
        tokens, met = traffic.serve(core)
    core.shutdown()
    (folder / kernels.LAUNCHES).write_bytes(pickle.dumps(launches))
    result = {"tokens": tokens, "met": met, "batches": worker.NativeOpsWorker.batches_launched, "syncs": watch.syncs}
    (folder / "result.json").write_text(json.dumps(result))


def stand_in_for_the_gpu():
    """Every kernel runs in Triton's interpreter, with the block sizes that vLLM chooses for an H100."""
    from vllm_trace.engine.cpu import interpreter, streams

    streams.install()
    interpreter.install()
    torch.cuda.get_device_capability = lambda device=None: (9, 0)


def check_views_of_host_memory(platform):
    """A view that is a copy would not fail. The model runner would read stale inputs."""
    host = torch.zeros((2, 3), dtype=torch.int32, pin_memory=True)
    view = platform.get_accelerator_view_from_cpu_tensor(host)
    host[1, 2] = 7
    if view.device.type != platform.device_type or (view + 1).tolist() != [[1, 1, 1], [1, 1, 8]]:
        raise RuntimeError(f"the device can't read pinned host memory in place: it sees {view}")


def plant_a_sync(device_type):
    """The tap reads a number from the device whenever it hands an event over."""
    on_device = torch.zeros(1, device=device_type)
    write = Ring.write

    def read_and_write(*args, **kwargs):
        on_device.item()
        return write(*args, **kwargs)

    Ring.write = read_and_write


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
