"""The half of recording.py that runs inside an engine. All times are CPU seconds of the whole process."""

import gc
import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any

from server import Server
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.outputs import KVConnectorOutput

from vllm_trace.engine.features import FEATURES
from vllm_trace.engine.tap.core import Tap
from vllm_trace.recorder import settings
from vllm_trace.recorder.handover import Handover
from vllm_trace.traces.format import layout
from vllm_trace.traces.scenario.schema import Send

_STEPS_A_TURN = 25
_STEPS = {"1": 10_000, "32": 1500, "256": 600}


class Recording:
    def __init__(self, server: Server, trace: Path, keep: str = "all", *, follow: bool = False) -> None:
        os.environ.update({settings.KEEP: keep, settings.FOLLOW: str(int(follow))})
        self._trace, self._sink = trace, Handover(trace, settings.read_settings(print).buffer)
        self._tap = Tap(server.core, self._sink, FEATURES, lambda core: {**server.header, "worker": None})

    def let_the_packer_catch_up(self, most: int = 0) -> None:
        """A model that costs nothing makes steps many times as fast as any GPU."""
        while self._sink.backlog > most:
            time.sleep(0.002)

    def helpers(self) -> dict[str, tuple[float, int]]:
        """The CPU seconds and the peak memory in MB of the packer, which names our trace, and of its child."""
        found, packer = {}, None
        for entry in sorted(Path("/proc").glob("[0-9]*"), key=lambda it: int(it.name)):
            try:
                command, stat = (entry / "cmdline").read_text(), (entry / "stat").read_text().rpartition(")")[2].split()
                is_packer = "recorder.packer" in command and f"{self._trace}/" in command
                if is_packer or stat[1] == packer:
                    peak = int((entry / "status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
                    seconds = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
                    found["packer" if is_packer else "follower"], packer = (seconds, peak), packer or entry.name
            except (OSError, IndexError):
                continue
        return found

    def end(self) -> int:
        """Returns the bytes of its segments."""
        self._tap.log.end()
        while layout.is_recording(self._trace / "engine-0"):
            time.sleep(0.05)
        return sum(path.stat().st_size for path in self._trace.rglob("*.arrow"))


def pickle_every_step(server: Server, path: Path) -> None:
    scheduler, file = server.core.scheduler, path.open("wb", buffering=0)
    update = scheduler.update_from_output

    def update_and_write(*arguments: Any) -> Any:
        outputs = update(*arguments)
        file.write(pickle.dumps((*arguments, outputs), pickle.HIGHEST_PROTOCOL))
        return outputs

    scheduler.update_from_output = update_and_write


def costs(trace: Path, *running: str) -> dict[str, dict[str, float]]:
    """Each load runs twice. A hold-up that is the recorder's, and not the machine's, falls on the same step in both."""
    trace.mkdir(parents=True)
    results = {}
    for it in running:
        (one, ones), (other, others) = (_costs(trace / f"{it}-{n}", int(it), _STEPS.get(it, 75)) for n in range(2))
        first, *later = map(min, ones, others)
        results[it] = {name: (one[name] + other[name]) / 2 for name in one} | {"first": first, "held_up": max(later)}
    return results


def _costs(trace: Path, running: int, steps: int) -> tuple[dict[str, float], list[float]]:
    """Also returns how much longer each step took. The servers take turns, so that a slow spell falls on all alike."""
    bare, plain, recorded, pickled = servers = [Server(running, "") for _ in range(4)]
    bare.time_the_scheduler()
    recording = Recording(recorded, trace)
    pickle_every_step(pickled, trace.with_suffix(".pickle"))
    recording.let_the_packer_catch_up()
    gc.disable()  # a collection would fall on whichever server is next
    for until in range(_STEPS_A_TURN, steps + 1, _STEPS_A_TURN):
        for number in range(len(servers)):
            servers[(number + until // _STEPS_A_TURN) % len(servers)].serve(until)
    scheduler, unrecorded = bare.scheduler_seconds, plain.seconds + plain.input_seconds
    held_up = [one - other for one, other in zip(recorded.step_seconds, plain.step_seconds, strict=True)]
    shares = {
        "scheduler": scheduler / bare.steps,
        "recording": (recorded.seconds + recorded.input_seconds - unrecorded) / scheduler,
        "pickle": (pickled.seconds + pickled.input_seconds - unrecorded) / scheduler,
    }
    # The packer polls while it waits, so it is timed over as many steps again, with only its own server running.
    recording.let_the_packer_catch_up()
    started = recording.helpers()["packer"][0]
    recorded.serve(2 * steps)
    recording.let_the_packer_catch_up()
    packer, packers_memory = recording.helpers()["packer"]
    recording.end()
    return shares | {"packer": (packer - started) / scheduler, "packer MB": packers_memory}, held_up


def sizes(trace: Path, running: str, steps: str, workload: str) -> dict[str, float]:
    server = Server(int(running), workload)
    recording = Recording(server, trace)
    while server.steps < int(steps) and not server.is_done:
        server.serve(server.steps + 10)
        recording.let_the_packer_catch_up(2**24)
    return {"bytes": recording.end(), "generated": server.tokens, "prompts": server.distinct_prompt_tokens}


def spinning(trace: Path, steps: str) -> float:
    """Bytes a step while a lookup is pending."""
    server = Server(1, "", connector=True)
    server.core.scheduler.connector.get_num_new_matched_tokens = lambda *args: (None, False)
    recording = Recording(server, trace)
    while server.steps < int(steps):
        server.serve(server.steps + 1000)
        recording.let_the_packer_catch_up(2**24)
    return recording.end() / server.steps


def steady(trace: Path, steps: str) -> int:
    """For viewer.py: eight requests at a time, and a new one every ten steps."""
    server = Server(8, "", range(39, 120))
    recording = Recording(server, trace)
    while server.steps < int(steps):
        server.serve(min(server.steps + 1000, int(steps)))
        recording.let_the_packer_catch_up(2**24)
    recording.end()
    return server.steps


def late_crash(trace: Path, steps: str, keep: str, paced: str) -> dict[str, Any]:
    """32 requests run, as fast as they can until the last `paced` steps, which take 6 ms each. Then a request is
    aborted with its load pending, and the connector reports a save after the request is gone."""
    server, largest, written, memory = Server(32, "", connector=True), [0], dict[str, int](), []
    connector, core = server.core.scheduler.connector, server.core
    connector.get_num_new_matched_tokens = lambda it, hit: (32, True) if it.request_id == "victim" else (0, False)
    connector.request_finished_all_groups = lambda it, blocks: (it.request_id == "victim", None)
    recording = Recording(server, trace, keep, follow=True)
    threading.Thread(target=_watch_the_size, args=(trace, largest, written), daemon=True).start()
    while server.steps < int(steps):
        is_paced, began = server.steps >= int(steps) - int(paced), time.monotonic()
        server.serve(server.steps + 20)
        server.step_seconds.clear()
        recording.let_the_packer_catch_up(2**25)
        time.sleep(max(began + 20 * 0.006 - time.monotonic(), 0) * is_paced)
        if server.steps % (int(steps) // 10) < 20:
            memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 // 2**20)
    helpers = recording.helpers()
    server.add(Send("", "submit", "victim", tuple(range(100, 133))))
    server.serve(server.steps + 60, admits=False)
    core._handle_client_request(EngineCoreRequestType.ABORT, ["victim"])
    try:
        for report in ("finished_recving", "finished_sending"):
            server.reports.append(KVConnectorOutput(**{report: {"victim"}}))
            server.serve(server.steps + 2)
    except AssertionError:
        recording.end()
        return {"largest": largest[0], "written": sum(written.values()), "memory": memory, **helpers}
    raise SystemExit("the bug did not strike")


def _watch_the_size(trace: Path, largest: list[int], written: dict[str, int]) -> None:
    while True:
        try:
            now = {it.name: it.stat().st_size for it in os.scandir(trace / "engine-0")}
        except FileNotFoundError:
            continue
        largest[0] = max(largest[0], sum(now.values()))
        written.update({name: size for name, size in now.items() if name.endswith(layout.PACKED)})
        time.sleep(0.1)


if __name__ == "__main__":
    gc.freeze()
    name, folder, *rest = sys.argv[1:]
    print(json.dumps(globals()[name](Path(folder), *rest)))
