"""Make the list of known crashes that `trace triage` looks a log up in. scoreboard.py calls this."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from packaging.version import Version

import vllm_trace
from tests.support import case
from tests.support.known_cases import CLEAN, HISTORY, ON_ONE_RELEASE
from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.replayer.triage.known import LIST, KnownBug, KnownCrash
from vllm_trace.replayer.triage.place import innermost
from vllm_trace.traces.inputs import EXAMPLE, example_names
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.reader import read_scenario

_KINDS_OF_RULES = {"content", "lifetime", "ledger", "bounds", "stall", "waste", "warning", CLEAN}


def crash_of(bug: KnownBug, result: vllm_trace.Result, scenario: Path) -> KnownCrash | None:
    if not isinstance(result.failure, Raised) or (frame := innermost(result.failure.traceback)) is None:
        return None
    return KnownCrash(bug, result.failure.type, frame.file, frame.function, frame.source, scenario.read_text())


def crashes_of_the_cases(session: vllm_trace.Session) -> Iterator[KnownCrash]:
    """The bundled examples and the tests' cases, each on its own release."""
    endings = {name: list(it.values()) for name, it in HISTORY.items()} | {
        k: it[:1] for k, it in ON_ONE_RELEASE.items()
    }
    names = [name for name, it in endings.items() if not _KINDS_OF_RULES.issuperset(it)]
    for name in sorted(names, key=lambda it: Version(read_scenario(case(it)).vllm)):
        scenario, number = read_scenario(case(name)), name.partition("-")[0]
        clean = [since for since, it in HISTORY.get(name, {}).items() if it == CLEAN]
        later = [it for it in clean if Version(it) > Version(scenario.vllm)]
        fixed = next((it for it in TESTED if later and Version(it) >= Version(later[0])), None)
        report = f"https://github.com/vllm-project/vllm/issues/{number}" if number.isdigit() else None
        example = EXAMPLE + name if name in example_names(".toml") else None
        bug = KnownBug(scenario.title, report, example, scenario.vllm, fixed)
        yield from filter(None, [crash_of(bug, session.replay(case(name)), case(name))])


def write_crashes(crashes: list[KnownCrash]) -> None:
    """Of two with one scenario, the first is kept."""
    distinct = {it.scenario: it for it in reversed(crashes)}
    LIST.write_text(json.dumps([asdict(it) for it in reversed(distinct.values())], indent=1) + "\n")
