import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import TESTS, assert_refused, case, events_of, trace, trace_json
from tests.support.buried import FOUNDING
from tests.support.random_scenarios import random_scenario
from vllm_trace.traces import events as ev
from vllm_trace.traces.inputs import EXAMPLES
from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.edits import with_sends
from vllm_trace.traces.scenario.reader import read_scenario
from vllm_trace.traces.scenario.renaming import renamed, tokens_of
from vllm_trace.traces.scenario.writer import scenario_text

TOKENS = st.lists(st.integers(3, 9), min_size=1, max_size=12).map(tuple)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    name=st.text(), prompt=TOKENS, says=TOKENS, title=st.text(), heat=st.floats(allow_nan=False), ready=st.booleans()
)
def test_a_written_scenario_reads_back(tmp_path_factory, name, prompt, says, title, heat, ready):
    keys = {"says": says, "drafts": (s.Draft(1, 0), s.Draft(2, None, 1)), "sampling": {"temperature": heat, name: [1]}}
    send = s.Send("", "submit", name, prompt, resumable=True, kv_load=0, images=(s.Image(name, 0, 1),), **keys)
    during = (s.Cancel(name), s.Utility("pause_scheduler", ("keep", False)))
    script = (send, s.Step(3, during, ready), s.KvDone(saved=(name,)), s.Send("", "close", name), s.Expect((name,)))
    path = tmp_path_factory.mktemp("text") / "it.toml"
    written = s.Scenario(str(path), script, title, "0.17.1", {"speculative_config": {"method": "ngram"}}, s.Model(600))
    path.write_text(scenario_text(written, [title]))
    assert with_sends(read_scenario(path), lambda it: replace(it, place="")) == written


def shared(one, other):
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=2, max_size=6))
def test_new_tokens_share_just_the_prefixes_that_the_old_ones_did(texts):
    old = s.Scenario("", tuple(s.Send("", "submit", f"id{n}", p, says=says) for n, (p, says) in enumerate(texts)))
    new = renamed(old, tokens_of(old))
    assert tokens_of(new).isdisjoint(tokens_of(old))
    before, after = ([it.prompt + it.says for it in scenario.sends()] for scenario in (old, new))
    assert [shared(*it) for it in itertools.product(before, before)] == [
        shared(*it) for it in itertools.product(after, after)
    ]


@pytest.mark.parametrize("bug", FOUNDING)
def test_a_trace_becomes_a_scenario_that_fails_alike(session, tmp_path, bug):
    assert session.export(f"example:{bug}", tmp_path / "it.toml", to="scenario").faithful
    assert session.replay(tmp_path / "it.toml").findings == session.replay(f"example:{bug}").findings


def batches(path):
    return [it.event[:5] for it in events_of(path, ev.Schedule) if it.event.req_ids]


@pytest.mark.parametrize("release", ["0.17.1", "0.35.0"])
def test_an_exported_scenario_is_scheduled_as_its_trace_was(session, tmp_path, release):
    """A grammar is replaced by another, under which drafts fare otherwise."""
    texts = (random_scenario(seed, release) for seed in itertools.count())
    for number, text in enumerate(itertools.islice((it for it in texts if "regex" not in it), 12)):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "in.toml").write_text(text)
        session.replay(folder / "in.toml", output=folder / "first", worker=False)
        assert session.export(folder / "first", folder / "out.toml", to="scenario").faithful
        session.replay(folder / "out.toml", output=folder / "second", worker=False)
        assert batches(folder / "second") == batches(folder / "first"), text


def test_a_trace_that_begins_at_a_checkpoint_is_exported(session, tmp_path):
    assert session.export(TESTS / "samples/from-a-checkpoint-2.zip", tmp_path / "it.toml", to="scenario").faithful


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-rA", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_an_exported_test_and_a_folder_of_inputs_fail_on_the_bug_and_pass_on_the_fix(session, tmp_path):
    assert session.export("example:42492", tmp_path / "test_reused_id.py", to="pytest").faithful
    shutil.copy(EXAMPLES / "42492.zip", tmp_path)
    shutil.copy(case("42492-reused-id-silent"), tmp_path / "SILENT.TOML")
    session.replay(case("healthy-speculation"), output=tmp_path / "healthy")
    (tmp_path / "pyproject.toml").write_text("[project.scripts]\nother = 'it:main'\n")
    assert "1 test collected" in run_pytest(tmp_path, "--collect-only").stdout
    bug = run_pytest(tmp_path, "--trace-vllm", "0.17.1")
    assert "3 failed, 1 passed" in bug.stdout, bug.stdout
    assert "First bad step: 2, request 'a'" in bug.stdout
    fix = run_pytest(tmp_path, "--trace-vllm", "own", "--trace-patch", EXAMPLES / "42492-fix.patch")
    assert "4 passed" in fix.stdout, fix.stdout


def test_what_cannot_be_judged_or_read_never_passes(tmp_path):
    shutil.copy(case("42492-reused-id-silent"), tmp_path / "fine.toml")
    (tmp_path / "typo.toml").write_text('vllm = "0.17.1"\nscript = [{do="sumbit"}]\n')
    (tmp_path / "pytest.ini").write_text("[pytest]\ntrace_vllm = 0.17.1\n")
    misfit = ("--trace-patch", tmp_path / "misfit.patch")
    misfit[1].write_text("--- a/vllm/v1/request.py\n+++ b/vllm/v1/request.py\n@@ -1 +1 @@\n-no such line\n+other\n")
    done = run_pytest(tmp_path, *misfit)
    assert "2 failed" in done.stdout and "Did you mean 'submit'" in done.stdout, done.stdout
    assert "1 failed, 1 skipped" in run_pytest(tmp_path, *misfit, "--trace-skip-inconclusive").stdout


def tracks_of(path):
    entries = json.loads(path.read_text())["traceEvents"]
    names = {(it["pid"], it["tid"]): it["args"]["name"] for it in entries if it["name"] == "thread_name"}
    on = [it for it in entries if it["ph"] in "Xi"]
    return {
        name: sorted((it for it in on if (it["pid"], it["tid"]) == key), key=lambda it: it["ts"])
        for key, name in names.items()
    }


def test_a_timeline_has_a_track_for_each_use_of_an_id_and_needs_no_engine(tmp_path):
    empty = {"VLLMTRACE_CACHE": str(tmp_path / "cache")}
    code, told = trace_json("export", "example:42492", "--to", "perfetto", "-o", tmp_path / "it.json", env=empty)
    assert (code, told["faithful"], (tmp_path / "cache").exists()) == (0, True, False)
    tracks = {name: [it["name"] for it in entries] for name, entries in tracks_of(tmp_path / "it.json").items()}
    assert tracks == {
        "Steps": ["step 1", "step 2"],
        "a": ["submit", "waiting", "prefill", "finished: abort"],
        "a (use 2)": ["submit", "waiting", "prefill", "CRASH: AssertionError"],
    }


def test_the_slices_of_a_track_never_overlap_and_findings_are_marked(session, tmp_path):
    session.export(case("healthy-preemption"), tmp_path / "busy.json", to="perfetto")
    tracks = tracks_of(tmp_path / "busy.json")
    assert set(tracks) == {"Steps", *"abcde"}
    assert {"waiting", "prefill", "decode", "preempted", "finished: length"} <= {
        it["name"] for n in "abcde" for it in tracks[n]
    }
    for entries in tracks.values():
        slices = [it for it in entries if it["ph"] == "X"]
        assert all(0 < one["dur"] <= other["ts"] - one["ts"] for one, other in itertools.pairwise(slices))
    session.export(case("43226"), tmp_path / "bug.json", to="perfetto")
    assert {"loading KV", "KV loaded", "BROKEN: lifetime"} <= {
        it["name"] for it in tracks_of(tmp_path / "bug.json")["a"]
    }


def test_bad_exports_are_refused(tmp_path):
    assert_refused(trace("export", "example:42492", "--to", "json", "-o", tmp_path / "it"), "perfetto")
    assert_refused(trace("export", "example:42492", "--to", "scenario", "-o", tmp_path), "already exists")
    assert_refused(trace("export", tmp_path / "none", "--to", "pytest", "-o", tmp_path / "it"), "none")
    assert not list(tmp_path.iterdir())
