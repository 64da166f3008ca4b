"""Read a log, say which known bugs crash as it does, and search for a scenario that does."""

import contextlib
import itertools
import random
import re
import shlex
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.names import EngineName, spelling_of
from vllm_trace.engine.provision.releases import OLDEST, TESTED
from vllm_trace.replayer.cases.records import ShrunkCase
from vllm_trace.replayer.cases.reproducers import reproducer
from vllm_trace.replayer.compare.verdict import capitalized
from vllm_trace.replayer.features import tuning
from vllm_trace.replayer.fuzz.folder import require_empty
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.local import open_pool
from vllm_trace.replayer.pool.slots import PoolSlot, Target
from vllm_trace.replayer.results import EXIT_CODES, JsonReport
from vllm_trace.replayer.triage.engines import LikeTheLog
from vllm_trace.replayer.triage.known import KnownBug, KnownCrash, known_like
from vllm_trace.replayer.triage.log import Log, read_log
from vllm_trace.replayer.triage.place import Sources, as_a_change, context_of, innermost, locate, runs_in_a_replay
from vllm_trace.replayer.triage.search import Search
from vllm_trace.replayer.triage.tracebacks import Traceback
from vllm_trace.traces.errors import CannotJudge
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.reader import parse_scenario
from vllm_trace.traces.text import replace_text

MINUTES = 3.0
_RECORD = "To catch it, serve under `trace record`."
_DEVICE_FAULTS = {
    r"device-side assert": (
        "a device-side assert. Its traceback is only where the host noticed it, so there is no line to aim at. "
        f"An invalid token id from vLLM's bookkeeping can cause one, and a replay finds that. {_RECORD}"
    ),
    r"(?i)out of memory|OutOfMemoryError|OOMKilled|\bMemoryError": (
        "an out-of-memory error, which a replay has no device to show. "
        "If it was the GPU's memory, lower gpu_memory_utilization or max_num_batched_tokens."
    ),
    r"NCCL error|ncclSystemError|DistBackendError|collective operation timeout": (
        "an NCCL fault. That is between the devices, which a replay doesn't have. "
        "Look for an earlier error in each rank's log."
    ),
    r"(?:CUDA|HIP|cuda|Triton) ?[Ee]rror|illegal memory access|AcceleratorError|CUBLAS_STATUS": (
        "a CUDA fault. That is in a kernel or the device, which a replay doesn't run. "
        "CUDA_LAUNCH_BLOCKING=1 shows which kernel."
    ),
}


@dataclass(frozen=True)
class TriageOptions:
    vllm: EngineName | None
    seed: int | None
    minutes: float
    known: bool
    folder: Path | None
    jobs: int | None


@dataclass(frozen=True)
class Triaged(JsonReport):
    vllm: str | None
    """What was searched, or else the version that the log names."""
    failure: Raised | None
    """The log's."""
    reason: str
    known: tuple[KnownBug, ...] = ()
    reproducer: str | None = None
    command: str | None = None
    needs: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    batch: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    seed: int | None = None
    cases: int = 0
    seconds: float = 0.0
    interrupted: bool = False

    @property
    def exit_code(self) -> int:
        return EXIT_CODES["clean" if self.reproducer else "unknown"]


def triage(text: str, wanted: TriageOptions, engines: Engines, progress: Progress) -> Triaged:
    if wanted.folder is not None:
        require_empty(wanted.folder)
    began, log = time.monotonic(), read_log(text)
    crash = log.traceback
    known = known_like(crash) if crash and wanted.known else []
    told = Triaged(log.version, _raised(crash) if crash else None, "", tuple(it.bug for it in known))
    told = replace(told, settings=log.settings, batch=log.batch)
    try:
        _require_a_line_to_aim_at(crash, text)
        name, warnings = (wanted.vllm, ()) if wanted.vllm else _release(log.version)
        seed = random.randrange(10**6) if wanted.seed is None else wanted.seed
        told = replace(told, vllm=str(name), warnings=warnings, seed=seed)
        told = _search(told, log, name, known, wanted, engines, progress)
    except CannotJudge as error:
        told = replace(told, reason=capitalized(str(error)))
    except KeyboardInterrupt:
        told = replace(told, reason="The search was interrupted.", interrupted=True)
    return replace(told, seconds=round(time.monotonic() - began, 1))


def _raised(crash: Traceback) -> Raised:
    frame, frames = innermost(crash.frames), tuple(crash.frames)
    file, line, function = (frame.file, frame.line or None, frame.function) if frame else (None, None, None)
    return Raised(
        0, None, crash.message or frames[-1].source, crash.type or "an exception", file, line, function, frames
    )


def _require_a_line_to_aim_at(crash: Traceback | None, text: str) -> None:
    frame = innermost(crash.frames) if crash else None
    is_replayed = frame is not None and runs_in_a_replay(frame)
    said = f"{crash.type}: {crash.message}" if crash and is_replayed else text
    for pattern, fault in _DEVICE_FAULTS.items():
        if re.search(pattern, said):
            raise CannotJudge(f"the log shows {fault}")
    if crash is None:
        raise CannotJudge(
            f"the log has no Python traceback. If the server hung or was killed, it leaves none. {_RECORD}"
        )
    if crash.type == "EngineDeadError" or "Worker failed with error" in crash.message:
        raise CannotJudge(
            "the log only shows that another process died. Give the whole log, with that one's traceback."
        )
    if not is_replayed:
        last = frame or crash.frames[-1]
        outside = "A replay runs only the engine core, the model runner's bookkeeping and some KV connectors."
        raise CannotJudge(f"the exception comes from {last.function} in {last.file}. {outside}")


def _release(version: str | None) -> tuple[str, tuple[str, ...]]:
    """A development build has the number of the release after the one that it follows."""
    if version is None:
        raise CannotJudge("the log does not say which vLLM this was. Name it with --vllm.")
    number = re.match(r"(\d+\.\d+\.\d+)(\.post\d+)?(.*)", version.partition("+")[0])
    assert number is not None
    if not number[3] and Version(number[1]) >= OLDEST:
        return number[1] + (number[2] or ""), ()
    earlier = [it for it in TESTED if Version(it) < Version(number[1])]
    if not earlier:
        raise CannotJudge(f"the log is of vLLM {version}, and a replay needs {OLDEST} or later. Name one with --vllm.")
    return earlier[-1], (f"vLLM {version} is no release, so {earlier[-1]} stood in for it. --vllm takes a checkout",)


def _search(
    told: Triaged,
    log: Log,
    name: EngineName,
    known: list[KnownCrash],
    wanted: TriageOptions,
    engines: Engines,
    progress: Progress,
) -> Triaged:
    assert log.traceback is not None
    source = Sources(engines.get(name).installed.source)
    place = locate(log.traceback, source, str(name))
    text = "\n".join(source.lines(place.file))
    change, target = as_a_change(place, text), Target(name, measured=frozenset([place.file]))
    words = context_of(place, log.traceback.frames, source)
    with open_pool(wanted.jobs, None, progress, engines) as pool:
        pool.warm_up(target)
        both = pool.submit(PoolSlot.call, target, "engine.source:has_two_runners").result()
        lacking = pool.submit(PoolSlot.call, target, "engine.config.arguments:lacking", list(tuning.SETTINGS)).result()
        search = Search(pool, target, place, {it.approach[0] for it in change.lines.values()}, progress)
        cases = LikeTheLog(random.Random(told.seed), log, change, words, has_two_runners=both, lacking=lacking)
        found = search.among(parse_scenario(it.scenario, Path("a known bug")) for it in known)
        how = "A known bug's scenario" if found else "A scenario from the search"
        found = found or search.run(cases, wanted.minutes)
    told = replace(told, cases=search.cases)
    if found is None:
        return replace(told, reason=_why_not(search))
    path = _write(found, name, wanted.folder)
    flags = [] if isinstance(name, str) else ["--vllm", spelling_of(name)]
    flags += ["--no-worker"] if found.only_without_the_worker else []
    reason = f"{how} fails at the same statement, {place.file}:{place.lines.start}."
    reason += " The same place need not be the same cause."
    command = shlex.join(["trace", "replay", str(path), *flags, "--bisect"])
    return replace(told, reason=reason, reproducer=str(path), command=command, needs=found.needs)


def _why_not(search: Search) -> str:
    if not search.cases:
        return f"No case could be run. {search.refusal}".strip()
    reached = (
        f"{search.cases_there:,} of them ran that statement" if search.cases_there else "None got to that statement"
    )
    return f"None of {search.cases:,} cases fails as the log does. {reached}. Give it more --minutes. {_RECORD}"


def _write(found: ShrunkCase, name: EngineName, folder: Path | None) -> Path:
    """Without a folder it goes into the working one, under a name that is free."""
    release = name if isinstance(name, str) else None
    paths = (Path(folder or "", "reproducer.toml" if n == 1 else f"reproducer-{n}.toml") for n in itertools.count(1))
    path = next(it for it in paths if not it.exists())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, reproducer(found.played, release, found.needs, worker=not found.only_without_the_worker))
    return path
