"""A replay from a checkpoint is exact and clean wherever the whole run is, and says what it can't know."""

import msgpack
import pytest

import vllm_trace
from tests.support import SAMPLE, SCHEDULER, case, in_ci, make_patch, scenario, trace
from tests.support.random_scenarios import problem_from_checkpoints, random_scenario
from tests.support.viewing import LARGE, press, until, viewing
from vllm_trace.traces.format.checkpoints import pack_checkpoint

BUSY = ", ".join(f'{{do="submit", id="r{n}", prompt="{n}00-{n}20", max_tokens=40}}' for n in range(1, 7))


@pytest.mark.parametrize("release", in_ci(SAMPLE, SAMPLE[0], SAMPLE[-1]))
def test_random_runs_go_on_exactly_from_their_checkpoints_with_the_worker(session, tmp_path, release):
    for seed in range(5):
        (folder := tmp_path / str(seed)).mkdir()
        assert problem_from_checkpoints(session, random_scenario(seed, release, risky=True), folder) is None, seed


@pytest.fixture(scope="module")
def busy(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("busy")
    source = scenario(folder, "0.17.1", BUSY, "[engine]\nasync_scheduling = true\nmax_num_seqs = 2")
    session.replay(source, output=folder / "trace", checkpoint_every=25)
    return folder / "trace"


def test_a_clean_trace_is_replayed_whole(session, busy):
    result = session.replay(busy)
    assert (result.outcome, result.first_step, result.warnings) == ("clean", 1, ())


def test_a_run_from_a_checkpoint_is_saved_with_it(session, busy, tmp_path):
    late = session.replay(busy, from_step=60, output=tmp_path / "late")
    again = session.replay(tmp_path / "late")
    assert (again.outcome, again.first_step, again.steps) == ("clean", 51, late.steps)
    whole, part = (vllm_trace.find_request(vllm_trace.open_trace(it), "r3") for it in (busy, tmp_path / "late"))
    assert (part.prompt_token_ids, part.output_token_ids) == (whole.prompt_token_ids, whole.output_token_ids)
    assert "has steps 51 to" in trace("show", tmp_path / "late", "--step", 7).stderr


def test_other_code_starts_over_with_the_live_requests_and_gives_them_their_tokens(session, busy, tmp_path):
    result = session.replay(busy, vllm="0.35.0", from_step=60, output=tmp_path / "other")
    assert (result.outcome, result.first_step) == ("clean", 51), result.reason
    recorded, other = (vllm_trace.find_request(vllm_trace.open_trace(it), "r3") for it in (busy, tmp_path / "other"))
    assert other.prompt_token_ids + other.output_token_ids == recorded.prompt_token_ids + recorded.output_token_ids


def test_a_cause_before_the_window_is_said_so_and_nothing_is_called_fixed(session, tmp_path):
    session.replay(case("43226"), output=tmp_path / "trace", checkpoint_every=1, worker=False)
    assert session.replay(tmp_path / "trace").first_step == 1, "it goes back to where the request began"
    last = vllm_trace.open_trace(tmp_path / "trace").origins()[-1].segment
    for path in tmp_path.glob("trace/engine-0/0*"):
        if int(path.stem) < last:
            path.unlink()
    result = session.replay(tmp_path / "trace")
    assert (result.verdict, result.findings) == ("reproduced", ()), result.reason
    guard = "            assert req_id in self.requests\n            self._free_blocks(self.requests[req_id])\n"
    skipping = "            if req_id in self.requests:\n                self._free_blocks(self.requests[req_id])\n"
    hidden = session.replay(tmp_path / "trace", patches=[make_patch(tmp_path, "0.20.1", SCHEDULER, (guard, skipping))])
    assert (hidden.verdict, "had ended before" in hidden.reason) == ("inconclusive", True), hidden.reason
    assert any("the cause may lie before the window" in it.message for it in result.warnings)


def test_a_late_state_is_the_same_from_a_checkpoint_as_from_the_start(session, busy, tmp_path):
    session.replay(busy, output=tmp_path / "plain", checkpoint_every=10**6)
    (late,), (whole,) = (session.states(vllm_trace.open_trace(it), step=90) for it in (busy, tmp_path / "plain"))
    for request_id, state in whole.requests.items():
        own = {name: value for name, value in state.items() if not name.startswith("worker.")}
        assert {name: late.requests[request_id][name] for name in own} == own
    assert len(whole.requests) >= 2


@pytest.mark.matrix
async def test_the_viewer_reaches_a_step_that_its_first_replay_passed_over(session, tmp_path):
    crash = case("43226").read_text().replace("script = [", f"script = [{BUSY}, {{do='drain'}},")
    (tmp_path / "late.toml").write_text(crash.replace("max_tokens=40", "max_tokens=60"))
    session.replay(tmp_path / "late.toml", output=tmp_path / "trace", checkpoint_every=20, worker=False)
    async with viewing(session, tmp_path / "trace", size=LARGE) as pilot:
        journal = pilot.app.viewer.position.main
        assert (journal.result.first_step, journal.has_state(30)) == (61, False)
        journal.fill_in_the_background()
        await press(pilot, ":", ["30"], "enter")
        await until(pilot, "What changed")
        assert journal.state(("r1", 0), 30)["num_computed_tokens"] == 50


@pytest.mark.parametrize("name", ["subprocess:Popen", "vllm.config.vllm:VllmConfig", "vllm.v1.core.nothing:Here"])
def test_a_checkpoint_cannot_name_other_classes_than_the_bookkeeping(session, busy, tmp_path, name):
    session.replay(busy, from_step=60, output=tmp_path / "trace")
    checkpoint = vllm_trace.open_trace(tmp_path / "trace").checkpoint(1)
    top, layouts, nodes = msgpack.unpackb(checkpoint.state, strict_map_key=False)
    layouts[-1][0] = name
    hostile = checkpoint._replace(state=msgpack.packb([top, layouts, nodes]))
    (tmp_path / "trace/engine-0/000001.checkpoint").write_bytes(pack_checkpoint(hostile))
    result = session.replay(tmp_path / "trace")
    assert (result.outcome, f"may not name {name}" in result.reason) == ("unknown", True)


def test_checkpoints_do_not_grow_with_the_blocks_that_were_ever_handed_out(session, tmp_path):
    """0.17.1 keeps a list of them that it never reads."""
    script = '{do="submit", id="a", prompt="3-250", max_tokens=1}, {do="drain"},' * 150
    source = scenario(tmp_path, "0.17.1", script, "[engine]\nenable_prefix_caching = false")
    session.replay(source, output=tmp_path / "run", checkpoint_every=50, worker=False)
    run = vllm_trace.open_trace(tmp_path / "run")
    sizes = [len(run.checkpoint(it.segment).state) for it in run.origins()[1:]]
    assert len(sizes) >= 4 and sizes[-1] - sizes[0] < 200
