"""Run every tested release, and write the support table in docs/releases.md. With releases named, only check those."""

import argparse
import contextlib
import re
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vllm_trace
from tests.support import (
    ROOT,
    V1_RUNNER,
    assert_the_replayed_model_gets_what_the_live_one_got,
    case,
    record_and_replay,
    record_script,
    scenario,
    source_of,
    watching,
    with_runner,
)
from tests.support.features import FEATURES
from tests.support.kernel_proofs import digests_with_an_array_version, prove_kernels
from tests.support.known_cases import BY_RUNNER, CANNOT_RUN, HISTORY, ending_of, expected, moved_to
from tests.support.other_releases import (
    assert_a_recorded_case_ends_as_its_scenario,
    assert_it_gives_the_recorded_tokens,
)
from tests.support.random_scenarios import problem_from_checkpoints
from tests.support.real_size import FOUNDING_BUGS, MOST_BYTES, assert_the_bug_ends_as_on_a_small_engine, run_full
from tests.support.serving import crowd, recorded_server
from vllm_trace.engine.provision.imports import missing_imports
from vllm_trace.engine.provision.releases import TESTED
from vllm_trace.replayer.compare.exercises import exercises

PAGE = ROOT / "docs/releases.md"
TABLE = re.compile(r"(?m)^\| Release .*\n(\|.*\n)+")
SERVERS = (TESTED[0], TESTED[-1])


class Release:
    """Each method is a column. It returns the cell, or raises."""

    def __init__(self, release, session, folder, recordings):
        self.release, self.session, self.recordings = release, session, recordings
        self._folder, self.proven = folder, set()
        self.runners = ["V1", "V2"] if (source_of(release) / V1_RUNNER).exists() else ["V2"]

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def records(self):
        for runner in self.runners:
            target = self.folder() / "run"
            switches = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "V2"))}
            done = record_script(self.release, target, "frontends.py", "LLM", "async", env=switches | watching(target))
            assert done.returncode == 0, done.stderr[-2000:]
            assert runner == ("V1" if "gpu_model" in vllm_trace.open_trace(target).header["worker"]["runner"] else "V2")
            assert self.session.replay(target, worker=False).exact
            assert_the_replayed_model_gets_what_the_live_one_got(target)
        return ", ".join(self.runners)

    def cases(self):
        names = [name for name in HISTORY if expected(name, self.release) != CANNOT_RUN]
        for name in names:
            source = moved_to(self.release, name, self.folder())
            result = record_and_replay(self.session, source, source.with_name("trace"))
            assert ending_of(result) == expected(name, self.release), (name, result.reason)
            assert result.worker or "can't be replayed with" in result.warnings[0].message, name
        return str(len(names))

    def _features(self, settings_for, *, worker):
        """How many are clean. vLLM may refuse a feature, we may refuse it in the worker, or the release may fail."""
        clean, failed = 0, []
        for feature, (script, settings, _) in FEATURES.items():
            source = scenario(self.folder(), self.release, script, settings_for(settings))
            result = self.session.replay(source, worker=worker, output=source.with_name("trace"))
            if result.outcome == "unknown":
                assert re.search("can't run|can't be replayed with", result.reason), (feature, result.reason)
                continue
            assert self.session.replay(source.with_name("trace"), worker=worker).exact, feature
            clean += result.outcome == "clean"
            failed += [feature] * (result.outcome == "failed")
        return f"{clean}" + f"; fails: {', '.join(failed)}" * bool(failed)

    def core(self):
        return self._features(str, worker=False)

    def _worker(self, runner):
        if runner not in self.runners:
            return "none"
        return self._features(lambda settings: with_runner(settings, runner), worker=True)

    def checkpoints(self):
        """Each feature goes on exactly from its checkpoints, and survives redaction."""
        for feature, (script, settings, _) in FEATURES.items():
            for runner in self.runners:
                text = scenario(
                    folder := self.folder(), self.release, script, with_runner(settings, runner)
                ).read_text()
                problem = problem_from_checkpoints(self.session, text, folder)
                assert problem is None or re.search("can't run", problem), (feature, runner, problem)
        return "yes"

    def kernels(self):
        self.proven = prove_kernels(self.session, self.release, self.runners, self.folder())
        return str(len(self.proven))

    def v1(self):
        return self._worker("V1")

    def v2(self):
        return self._worker("V2")

    def real_size(self):
        for name in FOUNDING_BUGS:
            assert_the_bug_ends_as_on_a_small_engine(self.session, name, self.release, self.folder())
        peak = max(run_full(self.session, self.release, runner, self.folder()) for runner in self.runners)
        assert peak < MOST_BYTES
        return f"{peak / 1e9:.1f} GB"

    def exercises(self):
        """A release may fail one in its model runner, but not in its engine core."""
        failed = []
        for runner in self.runners:
            for exercise in exercises({"async_scheduling": True}, runner):
                trace = self.folder() / "trace"
                result = self.session.replay(exercise, vllm=self.release, worker=True, output=trace)
                if result.outcome == "failed":
                    failed.append(f"{exercise.name} ({runner})")
                    result = self.session.replay(exercise, vllm=self.release, worker=False)
                assert result.outcome == "clean", (exercise.name, runner, result.reason)
                assert not vllm_trace.open_trace(trace).header["unrecorded"]
        engine = self.session.engines.get(self.release)
        assert not missing_imports(engine.installed.source)
        assert not (moved := engine.call("engine.standins.moved:notes")), moved
        return "yes" + f"; fails: {', '.join(failed)}" * bool(failed)

    def others(self):
        for name in HISTORY:
            assert_a_recorded_case_ends_as_its_scenario(self.session, self.recordings / name, name, self.release)
        for server in SERVERS:
            assert_it_gives_the_recorded_tokens(
                self.session, self.recordings / server, self.release, self.folder() / "trace"
            )
        return "yes"


COLUMNS = {
    "Records": Release.records,
    "Cases": Release.cases,
    "Core": Release.core,
    "V1 runner": Release.v1,
    "V2 runner": Release.v2,
    "Kernels": Release.kernels,
    "Checkpoints": Release.checkpoints,
    "Real size": Release.real_size,
    "Exercises": Release.exercises,
    "Others' traces": Release.others,
}


def record_for_the_others(folder):
    def serve(release):
        with recorded_server(folder / release, ["--vllm", release], []) as port:
            crowd(port)

    with ThreadPoolExecutor(1) as pool, vllm_trace.Session() as session:
        served = pool.map(serve, SERVERS)
        for name in HISTORY:
            worker = False if (name, None) in BY_RUNNER else None  # else only some releases could replay it
            assert session.replay(case(name), output=folder / name, worker=worker).outcome != "unknown"
        list(served)


def row_of(release, recordings, titles=COLUMNS):
    with vllm_trace.Session() as session, tempfile.TemporaryDirectory() as folder:
        it, cells = Release(release, session, Path(folder), recordings), []
        for title in titles:
            try:
                cells.append(COLUMNS[title](it))
            except Exception:
                print(f"{release}, {title}: {traceback.format_exc()}", flush=True)
                cells.append("**no**")
    print(row := f"| {release} | {' | '.join(cells)} |", flush=True)
    return row, it.proven


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", choices=COLUMNS, action="append", help="try these columns, and write nothing")
    options = parser.parse_args()
    if options.only:
        with ThreadPoolExecutor(options.jobs) as pool:
            rows = pool.map(lambda it: row_of(it, None, options.only)[0], options.releases or TESTED)
            return any("**no**" in row for row in list(rows))
    with contextlib.ExitStack() as stack:
        record_for_the_others(recordings := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        pool = stack.enter_context(ThreadPoolExecutor(options.jobs))
        rows, proven = zip(*pool.map(lambda it: row_of(it, recordings), options.releases or TESTED), strict=True)
    if options.releases:
        return any("**no**" in row for row in rows)
    header = f"| Release | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|\n"
    PAGE.write_text(TABLE.sub(header + "\n".join(rows) + "\n", PAGE.read_text()))
    if unproven := digests_with_an_array_version() - set().union(*proven):
        print(f"No release has proven the array versions of {sorted(unproven)}.")
    return bool(unproven) or any("**no**" in row for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
