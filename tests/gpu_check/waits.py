"""Find out on a GPU which of torch's operations make the host wait, and which go on after they have returned.

`python waits.py > waits.json` needs only torch. A replay's stand-in for CUDA streams must agree with the answers, which
are kept in tests/samples/waits-on-an-h100.json.
"""

import json

import numpy as np
import torch

WAITS = """
dev[0].item()
dev.tolist()
int(dev[0])
float(dev[0])
bool(dev[0])
[1, 2, 3][dev[0]]
dev.cpu()
dev.to("cpu")
dev.to("cpu", non_blocking=True)
dev.to(torch.int32)
dev.to(device)
pinned.copy_(dev)
pinned.copy_(dev, non_blocking=True)
pageable.copy_(dev)
pageable.copy_(dev, non_blocking=True)
pinned[:2] = dev[:2]
dev.copy_(pinned)
dev.copy_(pinned, non_blocking=True)
dev.copy_(pageable)
dev.copy_(pageable, non_blocking=True)
dev.copy_(dev + 1)
pinned.to(device)
pinned.to(device, non_blocking=True)
pinned.to(device=device, dtype=torch.int32, non_blocking=True)
pageable.to(device)
pageable.to(device, non_blocking=True)
torch.from_numpy(np.arange(4)).to(device, non_blocking=True)
torch.tensor([1, 2], device=device)
torch.as_tensor([1, 2], device=device)
dev.new_tensor([1, 2])
torch.tensor([1, 2], pin_memory=True).to(device, non_blocking=True)
torch.zeros(4, device=device)
torch.full((4,), 7, device=device)
torch.arange(4, device=device)
torch.zeros_like(pinned, device=device)
dev.new_zeros(4)
dev[0] = 1
dev[0:1] = 1
dev[:2] = 1
dev[0] = dev[1]
dev[:2] = pageable[:2]
dev[:2] = pinned[:2]
dev[0] += 1
dev.fill_(1)
dev[rows]
dev[rows] = rows
dev[rows] = 1
dev[[0, 1]]
dev[[0, 1]] = rows
dev[np.arange(2)]
dev[pageable[:2]]
dev[pinned[:2]]
dev[pageable[0]]
dev[dev[0]]
dev[dev > 0]
dev[dev > 0] = 1
dev[dev >= 0] = dev + 1
dev[pageable >= 0] = dev + 1
dev + pageable[0]
dev.masked_fill_(dev > 0, 1)
dev.masked_select(dev > 0)
dev.index_fill_(0, rows, 1)
dev.index_select(0, rows)
dev.scatter_(0, rows, rows)
dev.nonzero()
dev.unique()
dev.sum()
dev.cumsum(0)
dev.topk(2)
torch.where(dev > 0, dev, 0)
torch.where(dev > 0)
torch.equal(dev, dev + 1)
torch.bincount(dev)
dev.repeat_interleave(2)
dev.repeat_interleave(dev)
dev.repeat_interleave(dev, output_size=4)
torch.cat([dev, dev])
pinned.sum().item()
pageable.tolist()
""".strip().splitlines()
"""Each is asked: has the current stream's earlier work ended when it returns?"""

RACES = """
dev.copy_(pinned, non_blocking=True); pinned.fill_(9); seen = dev
dev.copy_(pinned, non_blocking=True); pinned.numpy()[1] = 9; seen = dev
dev.copy_(pinned, non_blocking=True); np.add(pinned.numpy(), 1, out=pinned.numpy()); seen = dev
dev.copy_(pinned, non_blocking=True); pinned.numpy()[1] = 1; seen = dev
dev[:2].copy_(pinned[:2], non_blocking=True); pinned[2:] = 9; seen = dev
dev.copy_(pageable, non_blocking=True); pageable.fill_(9); seen = dev
seen = pinned.to(device, non_blocking=True); pinned.fill_(9)
seen = pinned.to(device, non_blocking=True); event.record(); event.synchronize(); pinned.fill_(9)
event.record(); busy(); seen = pinned.to(device, non_blocking=True); event.synchronize(); pinned.fill_(9)
seen = pinned.to(device, non_blocking=True); dev.tolist(); pinned.fill_(9)
pinned.copy_(dev + 1, non_blocking=True); seen = pinned.clone()
pinned.copy_(dev + 1, non_blocking=True); seen = torch.tensor(pinned.numpy().tolist())
pinned.copy_(dev + 1, non_blocking=True); seen = torch.tensor(pinned.numpy()[2])
pinned[:2].copy_(dev[:2] + 1, non_blocking=True); seen = torch.tensor(pinned.numpy()[2])
pinned.copy_(dev + 1, non_blocking=True); pinned.fill_(9); seen = pinned
pinned.copy_(dev + 1, non_blocking=True); main.synchronize(); seen = pinned.clone()
pageable.copy_(dev + 1, non_blocking=True); seen = pageable.clone()
seen = (dev + 7).to("cpu", non_blocking=True).clone()
dev.add_(1); on(side); seen = dev.clone()
dev.add_(1); side.wait_stream(main); on(side); seen = dev.clone()
dev.add_(1); event.record(); side.wait_event(event); on(side); seen = dev.clone()
side.wait_stream(main); busy(); dev.add_(1); on(side); seen = dev.clone()
on(side); busy(); busy(); seen = dev.clone(); on(main); dev.add_(1)
on(side); busy(); busy(); seen = dev.clone(); on(main); main.wait_stream(side); dev.add_(1)
""".strip().splitlines()
"""Each is asked: does `seen` differ from what it is when every statement is waited for?"""


def names_on(device, busy):
    numbers = [1, 1, 1, 1]
    return {
        "torch": torch,
        "np": np,
        "device": device,
        "dev": torch.tensor(numbers, device=device),
        "rows": torch.tensor([0, 1], device=device),
        "pinned": torch.tensor(numbers, pin_memory=True),
        "pageable": torch.tensor(numbers),
        "main": torch.cuda.current_stream(),
        "side": torch.cuda.Stream(),
        "event": torch.cuda.Event(),
        "on": torch.cuda.set_stream,
        "busy": busy,
    }


def _busy():
    torch.cuda._sleep(10**8)


def _prepared():
    names = names_on(torch.device("cuda"), _busy)
    torch.cuda.synchronize()
    _busy()
    return names


def _waits(statement):
    names = _prepared()
    (earlier := torch.cuda.Event()).record()
    exec(statement, names)
    return earlier.query()


def _seen(pieces):
    names = _prepared()
    for piece in pieces:
        exec(piece, names)
    torch.cuda.synchronize()
    torch.cuda.set_stream(names["main"])
    return names["seen"].tolist()


def _races(line):
    raced = _seen([line])
    return raced != _seen(f"torch.cuda.synchronize(); {it}" for it in line.split("; "))


def main():
    # The first use of a kernel or of an allocation may wait, whatever the operation. So the last answer counts.
    answers = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    answers["waits"] = {it: [_waits(it) for _ in range(3)][-1] for it in WAITS}
    answers["races"] = {it: [_races(it) for _ in range(3)][-1] for it in RACES}
    print(json.dumps(answers, indent=1))


if __name__ == "__main__":
    main()
