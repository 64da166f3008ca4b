"""Plant small faults in the newest vLLM, and count how many `trace check` finds. See docs/check.md.

Faults go into the statements of `FILES` that a search on the unchanged release runs. One that is not found counts as
a miss unless a file in survivors/ says why it is harmless.
"""

import argparse
import ast
import contextlib
import json
import random
import tempfile
import time
import tomllib
from collections import Counter
from pathlib import Path

from mutating import FAULTS, REWRITES, Edit, dropped_wait, edits_of, statements_of

import vllm_trace
from vllm_trace.engine.line_probes import number_of
from vllm_trace.engine.provision.changes import Change
from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.engine.replayed_code import FRONTEND
from vllm_trace.replayer.cases.records import PLAY_ALL
from vllm_trace.replayer.fuzz.command import made_up_cases
from vllm_trace.replayer.fuzz.generation import ON_REQUEST, SHARES
from vllm_trace.replayer.pool.local import LocalPool
from vllm_trace.replayer.pool.slots import PoolSlot, Target

FILES = (
    "vllm/v1/core/**/*.py",
    "vllm/v1/engine/core.py",
    "vllm/v1/request.py",
    "vllm/v1/structured_output/__init__.py",
    "vllm/v1/worker/gpu/*.py",
    "vllm/v1/worker/gpu/sample/*.py",
)
CONNECTORS = (
    "vllm/distributed/kv_transfer/kv_connector/v1/nixl/*.py",
    "vllm/distributed/kv_transfer/kv_connector/v1/offloading/*.py",
    "vllm/v1/kv_offload/cpu/manager.py",
    "vllm/v1/kv_offload/cpu/worker.py",
    "vllm/v1/simple_kv_offload/manager.py",
    "vllm/v1/simple_kv_offload/worker.py",
)
CONNECTOR_FEATURES = ("offloading", "simple-offloading", "nixl", "nixl-push")
RUNNERS = (
    "vllm/v1/worker/gpu/*.py",
    "vllm/v1/worker/gpu/mm/*.py",
    "vllm/v1/worker/gpu/model_states/*.py",
    "vllm/v1/worker/gpu/spec_decode/utils.py",
    "vllm/v1/worker/lora_model_runner_mixin.py",
    "vllm/v1/worker/mamba_utils.py",
)
RUNNER_FEATURES = ("images", "pipeline", "lora", "embeddings", "padding", "mamba", "async", "drafts")
CORE, LOCKSTEP = "vllm/v1/engine/core.py", "DPEngineCoreProc"
FRONTEND_AND_RANKS = (*FRONTEND, CORE, "vllm/v1/engine/coordinator.py", "vllm/v1/engine/core_client.py")
"""Of the engine core's file, only the class `LOCKSTEP`."""
AT_START_UP = ("kv_cache_planning.py", "kv_cache_config_builder.py", "attn_utils.py", "cudagraph_utils.py")
"""These size and lay out a real device's memory."""
SURVIVORS = [tomllib.loads(it.read_text()) for it in Path(__file__).with_name("survivors").glob("*.toml")]
LABELS = {name: label for file in SURVIVORS for label, names in file.items() for name in names}
_CENSUS_CASES = 3000


def lines_that_run(release: str, files: list[str], having: tuple[str, ...]) -> set[int]:
    target, lines, cases = Target(release, measured=frozenset(files)), set(), 0
    with contextlib.closing(LocalPool(1, lambda doing: None)) as pool:
        source = made_up_cases(pool, target, Change(), 0, set(SHARES) - {ON_REQUEST}, None, having)
        while cases < _CENSUS_CASES:
            batch = source.batch(8)
            for played in pool.submit(PoolSlot.call, target, PLAY_ALL, batch.scenarios, batch.rules).result():
                if played.obstacle is None:
                    source.learn(batch, played)
                    lines, cases = lines | played.lines, cases + 1
    return lines


def draw(texts: dict[str, str], ran: set[int], options: argparse.Namespace) -> list[Edit]:
    """The same number of each kind, from all the places where that kind can go."""
    faults = (dropped_wait, *FAULTS) if options.runners else FAULTS
    rng, rules = random.Random(options.seed), REWRITES if options.rewrites else faults
    drawn = []
    for rule in rules:
        edits = [it for file, text in texts.items() for it in edits_of(file, text, rule)]
        edits = [it for it in edits if number_of(it.file, it.statement.lineno) in ran]
        edits = [it for it in edits if not options.frontend or it.file != CORE or it.function.startswith(LOCKSTEP)]
        drawn.append(rng.sample(edits, len(edits)))
    return [it for one_of_each in zip(*drawn, strict=False) for it in one_of_each][: options.count]


def result_of(session: vllm_trace.Session, edit: Edit, text: str, options: argparse.Namespace) -> dict[str, object]:
    """`failed`, `clean`, `unknown` if the changed code can't be run, or `not run` if the search never got there."""
    with tempfile.TemporaryDirectory() as folder:
        (patch := Path(folder, "edit.patch")).write_text(edit.patch(text))
        began, how = time.monotonic(), {"seed": options.seed, "minutes": options.minutes, "jobs": options.jobs}
        try:
            done = session.check(vllm=options.release, patches=[patch], output=Path(folder, "out"), **how)
            is_only_unreached = done.warnings and all("never ran" in it for it in done.warnings)
            outcome = "not run" if done.outcome == "unknown" and is_only_unreached else done.outcome
            said = done.new[0].title if done.new else " ".join(done.warnings)
        except vllm_trace.TraceError as error:
            outcome, said = "unknown", str(error)
    return {"outcome": outcome, "said": said, "seconds": round(time.monotonic() - began), "minutes": options.minutes}


def print_shares(edits: list[Edit], results: list[dict]) -> None:
    columns = {"harmless": "Harmless", "failed": "Exit 1", "unknown": "Exit 125"}
    columns |= {"rescheduled": "Only rescheduled", "missed": "Missed"}
    print("| File | Mutants |", " | ".join(columns.values()), "| Caught |\n" + "|---" * (len(columns) + 3) + "|")
    counts = {file: Counter() for file in [*sorted({it.file for it in edits}), "All"]}
    for edit, result in zip(edits, results, strict=True):
        kind = result["outcome"] if result["outcome"] in columns else LABELS.get(edit.name)
        for file in (edit.file, "All"):
            counts[file][kind if kind in columns else "missed"] += 1
    for file, it in counts.items():
        harmful = it.total() - it["harmless"]
        share = f"{(it['failed'] + it['unknown']) / harmful:.0%}" if harmful else ""
        cells = file.removeprefix("vllm/v1/"), it.total(), *(it[kind] for kind in columns), share
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a second run goes on from them")
    parser.add_argument("--release", default=TESTED[-1])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=80)
    parser.add_argument("--minutes", type=float, default=3, help="a longer one searches the misses again")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--rewrites", action="store_true", help="keep behaviour instead, and count false alarms")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--connectors", action="store_true", help="plant them in the offloading and NIXL files instead")
    where.add_argument("--frontend", action="store_true", help="plant them in the frontend and the ranks instead")
    where.add_argument(
        "--runners", action="store_true", help="plant them in the model runner alone, and drop waits too"
    )
    options = parser.parse_args()
    patterns, having = (CONNECTORS, CONNECTOR_FEATURES) if options.connectors else (FILES, ())
    patterns, having = (RUNNERS, RUNNER_FEATURES) if options.runners else (patterns, having)
    patterns, having = (FRONTEND_AND_RANKS, ("frontend", "data-parallel")) if options.frontend else (patterns, having)
    options.folder.mkdir(parents=True, exist_ok=True)
    with vllm_trace.Session() as session:
        source = session.engines.get(options.release).installed.source
        paths = sorted(path for pattern in patterns for path in source.glob(pattern) if path.name not in AT_START_UP)
        texts = {str(path.relative_to(source)): path.read_text() for path in paths}
        if not (census := options.folder / f"lines-{options.release}.json").exists():
            census.write_text(json.dumps(sorted(lines_that_run(options.release, list(texts), having))))
        ran = set(json.loads(census.read_text()))
        numbers = [number_of(file, it.lineno) for file in texts for _, it in statements_of(ast.parse(texts[file]))]
        print(f"A search runs {sum(it in ran for it in numbers):,} of the {len(numbers):,} statements.", flush=True)
        edits, results = draw(texts, ran, options), []
        for number, edit in enumerate(edits):
            kept = options.folder / f"{'rewrite' if options.rewrites else 'mutant'}-{options.seed}-{number:03}.json"
            result = json.loads(kept.read_text()) if kept.exists() else {"outcome": "clean", "minutes": 0}
            is_excused = result["minutes"] and LABELS.get(edit.name) == "harmless"
            is_open = result["outcome"] in ("clean", "not run") and not is_excused
            if is_open and result["minutes"] < options.minutes:
                kept.write_text(json.dumps(result := result_of(session, edit, texts[edit.file], options)))
            results.append(result)
            place = f"{edit.file}:{edit.old.lineno}"
            print(f"{number} {result['outcome']}, {result['seconds']} s: {place} {edit.name}", flush=True)
            if result["said"]:
                print(f"    {result['said'][:200]}")
    if options.rewrites:
        print(f"{sum(it['outcome'] != 'clean' for it in results)} of {len(results)} rewrites were not called clean.")
    else:
        print_shares(edits, results)


if __name__ == "__main__":
    main()
