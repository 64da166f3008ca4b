"""`trace fuzz`: check what the user asks for, choose where the cases come from, and start the campaign."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_trace.engine.provision.cache import Progress
from vllm_trace.engine.provision.changes import Change
from vllm_trace.replayer.cases.reproducers import release_of
from vllm_trace.replayer.compare.inputs import Options
from vllm_trace.replayer.features import FEATURES, tuning
from vllm_trace.replayer.fuzz.campaign import Campaign
from vllm_trace.replayer.fuzz.caveats import Caveats
from vllm_trace.replayer.fuzz.folder import Found, ScenarioFolder, require_empty
from vllm_trace.replayer.fuzz.generation import ON_REQUEST, SHARES
from vllm_trace.replayer.fuzz.report import Fuzzed, Report
from vllm_trace.replayer.fuzz.sources import AroundAnInput, CoverageGuided, Source
from vllm_trace.replayer.pool.engines import Engines
from vllm_trace.replayer.pool.slots import Pool, PoolSlot, Target
from vllm_trace.replayer.shrink.start import InputRun
from vllm_trace.traces.errors import InputError
from vllm_trace.traces.format.reader import Trace
from vllm_trace.traces.scenario.reader import unknown_word
from vllm_trace.traces.scenario.renaming import renamed
from vllm_trace.traces.scenario.schema import Scenario

MINUTES = 2.0
"""If neither cases nor minutes are given."""


@dataclass(frozen=True)
class FuzzOptions:
    folder: Path
    around: Trace | Scenario | None
    seed: int | None
    cases: int | None
    minutes: float | None
    reuse_ids: bool
    without: Sequence[str]
    flags: Sequence[str]
    """The options that `trace replay` needs for the scenarios that are found."""
    on_found: Callable[[Found], None]
    having: Sequence[str] = ()

    def __post_init__(self) -> None:
        for option, names in (("--without", self.without), ("--with", self.having)):
            for name in set(names) - set(SHARES):
                raise unknown_word(option, "feature", name, SHARES)
        for name in set(self.having) & set(self.without):
            raise InputError(f"{name} is given to both --with and --without. Drop one.")
        if self.around is not None and (self.reuse_ids or self.without or self.having):
            raise InputError(
                "a search around an input keeps its actions, so --with, --without and --reuse-ids don't apply."
            )
        require_empty(self.folder)


def fuzz(
    wanted: FuzzOptions, engines: Engines, pool: Pool, target: Target, options: Options, progress: Progress
) -> Fuzzed:
    seed = random.randrange(10**6) if wanted.seed is None else wanted.seed
    engine = engines.get(target.name, target.patches, target.code)
    folder = ScenarioFolder(wanted.folder, release_of(target.name, wanted.around), wanted.flags)
    pool.warm_up(target)
    report = Report(folder, str(target.name), seed, wanted.on_found)
    source: Source
    if wanted.around is None:
        features = set(SHARES).difference(wanted.without, [] if wanted.reuse_ids else [ON_REQUEST])
        if "connector" in wanted.without:
            features -= {it.name for it in FEATURES if it.is_a_connector}.difference(wanted.having)
        source = made_up_cases(pool, target, engine.change, seed, features, options.worker, wanted.having)
    else:
        source = _neighbours(wanted.around, engines, target, options, seed)
    minutes = MINUTES if wanted.cases is None and wanted.minutes is None else wanted.minutes
    return Campaign(pool, target, source, report, Caveats(engine.change), progress).run(wanted.cases, minutes)


def made_up_cases(
    pool: Pool,
    target: Target,
    change: Change,
    seed: int,
    features: Collection[str],
    worker: bool | None,
    having: Sequence[str] = (),
) -> CoverageGuided:
    both = pool.submit(PoolSlot.call, target, "engine.source:has_two_runners").result()
    lacking = pool.submit(PoolSlot.call, target, "engine.config.arguments:lacking", list(tuning.SETTINGS)).result()
    # Releases with the V1 runner break the strict rules so often that other failures would get buried.
    is_strict = not pool.submit(PoolSlot.call, target, "engine.source:has_v1_runner").result()
    rng = random.Random(seed)
    return CoverageGuided(
        rng, features, worker, change, has_two_runners=both, lacking=lacking, wanted=having, is_strict=is_strict
    )


def _neighbours(
    around: Trace | Scenario, engines: Engines, target: Target, options: Options, seed: int
) -> AroundAnInput:
    """Search around the part of the input that fails on its own code, or around all of it if nothing does."""
    input_run = InputRun(engines, release_of(None, around) or target.name, around, replace(options, patches=()))
    if input_run.done.run.failure is None:
        return AroundAnInput(random.Random(seed), renamed(input_run.whole, frozenset()), input_run.rules)
    start = input_run.smallest_start()
    return AroundAnInput(random.Random(seed), start.played.scenario, start.rules)
