"""What the tests share. Nothing here stands in for vLLM: engines are the real releases."""

import difflib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import vllm_trace
from vllm_trace.engine.provision.releases import TESTED, provision
from vllm_trace.traces import events as ev
from vllm_trace.traces.format.writer import StreamWriter
from vllm_trace.traces.inputs import EXAMPLES

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
TRACE = str(Path(sysconfig.get_path("scripts"), "trace"))
SCHEDULER = "vllm/v1/core/sched/scheduler.py"
ASYNC_SCHEDULER = "vllm/v1/core/sched/async_scheduler.py"
CORE = "vllm/v1/engine/core.py"
V1_RUNNER, V2_RUNNER = "vllm/v1/worker/gpu_model_runner.py", "vllm/v1/worker/gpu/model_runner.py"
WATCHED_WORKER = "watched_worker.WatchedWorker"

NEWEST = TESTED[-1]
SAMPLE = ("0.17.1", "0.20.1", NEWEST)
"""The releases that the usual run of the tests uses. tools/matrix.py has all."""

every_release = pytest.mark.parametrize("release", SAMPLE)


def in_matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


def in_ci(names, *always):
    """All of `names` as parameters. Those not among `always` are left to the matrix."""
    assert set(always) <= set(names)
    return [it if it in always else in_matrix(it) for it in names]


def trace(*arguments, env=None, **options):
    """Run the installed command."""
    command = [TRACE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)


def trace_json(*arguments, **options):
    done = trace(*arguments, "--json", **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def assert_refused(done, *words):
    """Bad input: exit 2, one line that names the cause, and no traceback."""
    assert done.returncode == 2, done.stdout + done.stderr
    (message,) = done.stderr.splitlines()
    assert message.startswith("error: ")
    for word in words:
        assert word in message


def case(name):
    return next(path for folder in (TESTS / "cases", EXAMPLES) for path in sorted(folder.glob(f"{name}*.toml")))


def scenario(folder, release, script, rest=""):
    path = folder / f"scenario-{len(list(folder.glob('scenario-*')))}.toml"
    path.write_text(f'vllm = "{release}"\nscript = [\n{script}\n]\n{rest}\n')
    return path


def with_runner(settings, runner):
    before, _, model = settings.partition("[model]")
    return f'{before}\n[model]\nrunner = "{runner}"\n{model}'


def source_of(release):
    return provision(release, lambda doing: None).source


def make_patch(folder, release, file, *edits):
    """A diff against a real release. Each edit is a pair: text that occurs once, and what replaces it."""
    before = after = (source_of(release) / file).read_text()
    for old, new in edits:
        assert after.count(old) == 1, f"{old!r} occurs {after.count(old)} times in {file}"
        after = after.replace(old, new)
    diff = difflib.unified_diff(before.splitlines(True), after.splitlines(True), f"a/{file}", f"b/{file}")
    path = folder / f"change-{len(list(folder.glob('change-*')))}.patch"
    path.write_text("".join(diff))
    return path


def with_a_budget_of(tokens):
    """An edit that lowers the scheduler's own limit. One that only left budget unused would break a rule."""
    line = "        self.running: list[Request] = []\n"
    return line, f"{line}        self.max_num_scheduled_tokens = {tokens}\n"


def assert_the_fault_breaks_its_rule(session, folder, fault, *, worker=False, after=()):
    """`fault` is a rule, a script, its tables, a file and an edit to it. Only the rules in `after` may break first."""
    rule, script, tables, file, edit = fault
    patch = make_patch(folder, NEWEST, file, edit)
    result = session.replay(scenario(folder, NEWEST, script, tables), patches=[patch], worker=worker)
    assert result.baseline, result.reason
    assert (result.baseline.outcome, result.exit_code) == ("clean", 1), result.reason
    expected = [it.words for it in (*after, rule)]
    assert list(dict.fromkeys(it.rule for it in result.findings))[: len(expected)] == expected


def record_and_replay(session, source, target, **options):
    """Run an input, save the run, and require that the saved trace replays to the very same."""
    result = session.replay(source, output=target, **options)
    assert result.outcome != "unknown", result.reason
    again = session.replay(target, patches=options.get("patches", ()))
    assert again.exact, again.reason
    assert (again.outcome, again.steps) == (result.outcome, result.steps)
    # The rules on waste hold only in scenarios.
    assert again.findings == tuple(it for it in result.findings if it.kind != "waste" or it in again.findings)
    return result


def record_script(release, target, script, *arguments, env=None):
    """Record one of tests/programs in a managed engine, where this package is not installed."""
    command = ["python", TESTS / "programs" / script, *arguments]
    return trace(
        "record",
        "-o",
        target,
        "--vllm",
        release,
        "--",
        *command,
        env={"VLLMTRACE_FOLLOW": "0", **(env or {})},
        cwd=target.parent,
    )


def watching(target):
    """The environment of a recorded command that uses WATCHED_WORKER."""
    return {"PYTHONPATH": str(TESTS / "programs"), "MODEL_INPUTS": str(target.with_suffix(".inputs"))}


def assert_the_replayed_model_gets_what_the_live_one_got(target):
    done = trace("replay", target, "--worker", "--code", TESTS / "programs/standalone/watched_replay.py")
    assert done.returncode == 0, done.stdout
    live, replayed = (
        [json.loads(line) for line in text.splitlines()]
        for text in (target.with_suffix(".inputs").read_text(), done.stderr)
    )
    batches = [it for it in events_of(target, ev.Schedule) if it.event.req_ids]
    outputs = {it.event.batch: it.event for it in events_of(target, ev.ModelOutput)}
    for (step, _, batch), *both in zip(batches, live, replayed, strict=True):
        for place in unrecorded_drafts(batch, outputs.get(step)):
            for ids, _, _ in both:
                ids[place] = None
        assert both[0] == both[1], step


def unrecorded_drafts(batch, output):
    """The places of drafts that were rejected without ever leaving the device."""
    end = 0
    for request_id, tokens in output.sampled().items() if output and batch.draft_token_ids else ():
        row = batch.req_ids.index(request_id)
        end += batch.num_scheduled_tokens[row]
        yield from range(end - batch.draft_token_ids[row][max(len(tokens) - 1, 0) :].count(-1), end)


def events_of(path, kind=None):
    events = (path if isinstance(path, vllm_trace.Trace) else vllm_trace.open_trace(path)).events()
    return [it for it in events if kind is None or isinstance(it.event, kind)]


def write_trace(target, events):
    writer = StreamWriter(target)
    for stamped in events:
        writer.add(stamped)
    writer.close()
    return target


def altered(source, target, wanted, change):
    """Copy a trace with its first wanted event changed. Returns that event's step."""
    events = events_of(source)
    number = next(n for n, it in enumerate(events) if wanted(it))
    events[number] = events[number]._replace(event=change(events[number].event) or events[number].event)
    write_trace(target, events)
    return events[number].step


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
