"""What the timelines call a step, and where the viewer says that two runs part."""

import json

import pytest

from tests.support import SCHEDULER, V1_RUNNER, case, make_patch, scenario
from vllm_trace.replayer.journal.filling import filled
from vllm_trace.replayer.journal.store import Phase
from vllm_trace.replayer.journal.subject import Subject

SCRIPT = '{do="submit", id="a", prompt="100-107", max_tokens=4}'


@pytest.mark.parametrize("release", ["0.17.1", "0.35.0"])
def test_all_of_a_recomputed_prefill_is_a_prefill(session, tmp_path, release):
    """After the reset, 4 prompt tokens and 5 output tokens are computed in chunks of 4, 4 and 1."""
    script = """{do="submit", id="a", prompt="100-103", max_tokens=8}, {do="step", times=5},
    {do="call", method="reset_prefix_cache", args=[true]}"""
    source = scenario(tmp_path, release, script, "[engine]\nmax_num_batched_tokens = 4\nmax_num_seqs = 1")
    session.replay(source, output=tmp_path / "run", worker=False)
    session.export(tmp_path / "run", tmp_path / "it.json", to="perfetto")
    entries = json.loads((tmp_path / "it.json").read_text())["traceEvents"]
    slices = [(it["name"], it["args"]["first_step"]) for it in entries if it["name"] in ("prefill", "decode")]
    assert slices == [("prefill", 1), ("decode", 2), ("prefill", 6), ("decode", 9)]
    with filled(Subject(str(tmp_path / "run"), worker=False), session.fill) as journal:
        phases = [(Phase(phase).name.lower(), step) for step, phase, _ in journal.phases(1, range(1, 10))]
    assert phases == slices


def parting(session, one, other):
    with filled(one, session.fill) as first, filled(other, session.fill) as second:
        assert first.first_difference(second) == second.first_difference(first)
        return first.first_difference(second)


def test_runs_part_where_their_prompts_do(session, tmp_path):
    one, other = (scenario(tmp_path, "0.17.1", SCRIPT.replace("100-107", it)) for it in ("100-107", "200-207"))
    assert parting(session, Subject(str(one), worker=False), Subject(str(other), worker=False)) == 1


def test_runs_part_at_any_field_of_a_request(session, tmp_path):
    late = f'{SCRIPT}, {{do="step", times=2}}, {{do="submit", id="b", prompt="5", priority=PRIORITY}}'
    one, other = (scenario(tmp_path, "0.17.1", late.replace("PRIORITY", it)) for it in "12")
    assert parting(session, Subject(str(one)), Subject(str(other))) == 3


def test_a_run_with_the_worker_does_not_part_from_itself_without(session):
    source = str(case("healthy-speculation"))
    assert parting(session, Subject(source), Subject(source, worker=False)) is None


@pytest.mark.parametrize("bug", ["42490", "42760"])
@pytest.mark.matrix
def test_a_fix_in_the_worker_parts_the_runs_and_a_comment_does_not(session, tmp_path, bug):
    source = f"example:{bug}"
    step = parting(session, Subject(source), Subject(source, patches=(f"{source}-fix",)))
    assert step is not None and step <= session.replay(source, bisect=True).bisect.first_bad_step
    comment = make_patch(tmp_path, "0.17.1", SCHEDULER, ("\nclass Scheduler(", "\n# A comment.\nclass Scheduler("))
    assert parting(session, Subject(source), Subject(source, patches=(str(comment),))) is None


@pytest.mark.matrix
def test_runs_part_where_only_the_models_input_differs(session, tmp_path):
    source = str(scenario(tmp_path, "0.17.1", SCRIPT))
    usual = "# Normal scheduling case\n"
    patch = make_patch(tmp_path, "0.17.1", V1_RUNNER, (usual, f"{usual}            self.input_ids.np[0] += 1\n"))
    assert parting(session, Subject(source), Subject(source, patches=(str(patch),))) == 1
