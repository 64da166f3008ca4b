"""Run the scoreboard of vLLM's real bugs, and write docs/scoreboard.md and the list of known crashes.

A bug counts when its scenario fails on the last release before the fix, in the reported way, and no longer fails in
that way on the first release after it. The rows are in benchmarks/bugs/.
"""

import argparse
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

sys.path.append(str(Path(__file__).parent.parent))

from crashes import crash_of, crashes_of_the_cases, write_crashes

import vllm_trace
from vllm_trace.replayer.triage.known import KnownBug, KnownCrash
from vllm_trace.traces.raised import Raised
from vllm_trace.traces.scenario.reader import read_scenario

BUGS = Path(__file__).parent / "bugs"
PAGE = Path(__file__).parent.parent / "docs/scoreboard.md"
PARTS = {
    "core": "Bugs of the engine core",
    "runner": "Bugs of the model runner",
    "hybrid": "Bugs of the model runner with Mamba state",
    "encoder": "Bugs of the model runner with images and prompt embeddings",
    "pipeline": "Bugs between pipeline stages",
    "streams": "Bugs in the order of CUDA streams",
    "offloading": "Bugs of the offloading connectors",
    "stores": "Bugs of the connectors to stores",
    "two-engines": "Bugs between a prefiller and a decoder",
    "frontend": "Bugs of the frontend",
    "ranks": "Bugs between data-parallel ranks",
}

INTRODUCTION = """\
# Scoreboard

{counted} of {total} bookkeeping bugs that vLLM has fixed are reproduced by a [scenario](scenarios.md), with no GPU.

The bugs come from a sample of 93 merged fixes. These are the ones in the engine core, the model runner,
[the KV connectors](connectors.md), [the frontend](frontend.md) and [data-parallel ranks](data-parallel.md). The others
need threads. The sorting and the summaries are model-labelled. Each scenario was written with its fix in view, so the
board shows what the [checks](checks.md) can see, and not what a search finds unaided.

A bug counts when its scenario fails on the last release before the fix, in the reported way, and no longer fails in
that way on the first release after it. If no release shipped the bug, a patch undoes the fix. "After the fix" names
any other rule that the scenario still breaks there.

```sh
python benchmarks/scoreboard.py          # runs every row, and writes this page
python benchmarks/scoreboard.py 44297    # runs one row
```

The command fetches each release that a row names, and exits 1 if a row that should count does not. The rows are in
`benchmarks/bugs/`. It also writes the list of known crashes for [`trace triage`](triage.md).
"""


class Side(NamedTuple):
    """The code that a scenario runs on."""

    release: str
    undo: str = ""


@dataclass(frozen=True)
class Bug:
    part: str
    pr: int
    summary: str
    scenario: str = ""
    broken: str = ""
    undo: str = ""
    fixed: str = ""
    worker: bool = False
    fails_as: str = ""
    miss: str = ""

    @property
    def sides(self) -> tuple[Side, ...]:
        """With the bug, and without it."""
        return () if self.miss else (Side(self.broken or self.fixed, self.undo), Side(self.fixed))


class Score(NamedTuple):
    bug: Bug
    miss: str
    """Why it does not count. Empty if it does."""
    before: str = ""
    after: str = ""
    crash: KnownCrash | None = None


def read_bugs() -> list[Bug]:
    files = [it for part in PARTS if (it := BUGS / f"{part}.toml").exists()]
    return [Bug(file.stem, **row) for file in files for row in tomllib.loads(file.read_text())["bug"]]


def run(session: vllm_trace.Session, bug: Bug, side: Side) -> vllm_trace.Result:
    scenario = replace(read_scenario(BUGS / bug.scenario), vllm=side.release)
    return session.replay(scenario, patches=[BUGS / side.undo] if side.undo else [], worker=bug.worker)


def failures(result: vllm_trace.Result) -> list[str]:
    """Each broken rule's sentence, with the way in which it broke, and the exception's summary."""
    raised = [result.failure.summary] if isinstance(result.failure, Raised) else []
    rules = [f"{it.rule} ({it.form})" if it.form else it.rule for it in result.findings]
    return list(dict.fromkeys([*rules, *raised]))


def score(bug: Bug, broken: vllm_trace.Result, fixed: vllm_trace.Result) -> Score:
    for result in (broken, fixed):
        if result.outcome == "unknown":
            return Score(bug, f"It can't be judged on {result.vllm}: {result.reason}")
    before, after = ([it for it in failures(result) if bug.fails_as in it] for result in (broken, fixed))
    if not before:
        return Score(bug, f"With the bug it does not fail as reported: {'; '.join(failures(broken)) or 'clean'}.")
    if after:
        return Score(bug, f"It still fails so on {bug.fixed}.")
    known = KnownBug(bug.summary, _address(bug), None, str(broken.vllm), bug.fixed)
    is_gone = (
        not isinstance(fixed.failure, Raised) and not bug.undo
    )  # no release shipped a bug that a patch brings back
    crash = crash_of(known, broken, BUGS / bug.scenario) if is_gone else None
    return Score(bug, "", before[0], "; ".join(failures(fixed)) or "clean", crash)


def play(session: vllm_trace.Session, bugs: list[Bug]) -> list[Score]:
    """Release by release, since importing one takes far longer than its scenarios."""
    runs = [(bug, side) for bug in bugs for side in bug.sides]
    runs.sort(key=lambda it: (Version(it[1].release), it[1].undo))
    results = {it: run(session, *it) for it in runs}
    return [Score(it, it.miss) if it.miss else score(it, *(results[it, side] for side in it.sides)) for it in bugs]


def page(scores: list[Score]) -> str:
    counted = [it for it in scores if not it.miss]
    lines = [INTRODUCTION.format(counted=len(counted), total=len(scores))]
    for part, heading in PARTS.items():
        if rows := [it for it in counted if it.bug.part == part]:
            total = sum(it.bug.part == part for it in scores)
            lines += [f"## {heading}", "", f"{len(rows)} of {total} count.", ""]
            lines += ["| Fix | Bug | Fails on | As | After the fix |", "|---|---|---|---|---|", *map(_row, rows), ""]
    if misses := [it for it in scores if it.miss]:
        lines += ["## Misses", "", "| Fix | Bug | Why it does not count |", "|---|---|---|"]
        lines += [*(f"| {_fix(it.bug)} | {it.bug.summary} | {it.miss} |" for it in misses), ""]
    return "\n".join(lines)


def _row(it: Score) -> str:
    bug = it.bug
    where = bug.broken or f"{bug.fixed} with [the fix undone]({_link(bug.undo)})"
    cells = _fix(bug), f"{bug.summary} [Scenario]({_link(bug.scenario)})", where, it.before, f"{bug.fixed}: {it.after}"
    return f"| {' | '.join(cells)} |"


def _fix(bug: Bug) -> str:
    return f"[{bug.pr}]({_address(bug)})"


def _address(bug: Bug) -> str:
    return f"https://github.com/vllm-project/vllm/pull/{bug.pr}"


def _link(name: str) -> str:
    return f"../{(BUGS / name).resolve().relative_to(PAGE.resolve().parent.parent).as_posix()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prs", nargs="*", type=int, metavar="PR", help="run only these rows, and write no page")
    wanted, bugs = parser.parse_args().prs, read_bugs()
    if unknown := set(wanted) - {it.pr for it in bugs}:
        parser.error(f"no row is for {min(unknown)}")
    with vllm_trace.Session() as session:
        scores = play(session, [it for it in bugs if it.pr in wanted or not wanted])
        if not wanted:
            write_crashes([*(it.crash for it in scores if it.crash), *crashes_of_the_cases(session)])
    for it in scores:
        print(it.bug.pr, f"miss: {it.miss}" if it.miss else f"counts: {it.before}. After the fix: {it.after}")
    print(f"{sum(not it.miss for it in scores)} of {len(scores)} count")
    if not wanted:
        PAGE.write_text(page(scores))
    return any(it.miss and not it.bug.miss for it in scores)


if __name__ == "__main__":
    raise SystemExit(main())
