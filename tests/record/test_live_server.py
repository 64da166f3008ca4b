"""The main job: record a real `vllm serve` under concurrent clients, and replay it."""

import collections
import json
import shutil

import pytest

import vllm_trace
from tests.support import (
    NEWEST,
    SCHEDULER,
    altered,
    assert_the_replayed_model_gets_what_the_live_one_got,
    events_of,
    every_release,
    in_ci,
    make_patch,
    python,
    trace_json,
    with_a_budget_of,
)
from tests.support.other_releases import assert_it_gives_the_recorded_tokens
from tests.support.serving import API_KEY, crowd, recorded_server, talkers
from vllm_trace.replayer.features.frontend import streams
from vllm_trace.replayer.journal.filling import filled
from vllm_trace.replayer.journal.subject import Subject
from vllm_trace.traces import events as ev
from vllm_trace.traces.activity.queries import request_by_id

pytestmark = pytest.mark.live


def stock_vllm_has_a_gpu():
    probe = "import torch, vllm; assert torch.cuda.is_available()"
    return shutil.which("vllm") and shutil.which("nvidia-smi") and python(probe).returncode == 0


on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not stock_vllm_has_a_gpu(), reason="needs a GPU and a stock vLLM")]
MULTIPROCESS = ["--distributed-executor-backend", "mp"]
IN_PEACE = ["--shutdown-timeout", "60"]  # by default vLLM may kill its engine before that has shut down
SERVERS = {
    "newest": (["--vllm", NEWEST], [*MULTIPROCESS, *IN_PEACE], []),
    "newest-uniproc-sync": (["--vllm", NEWEST], ["--no-async-scheduling", *IN_PEACE], pytest.mark.matrix),
    "0.20.1": (["--vllm", "0.20.1"], MULTIPROCESS, pytest.mark.matrix),
    "0.17.1": (["--vllm", "0.17.1"], [], pytest.mark.matrix),
    "gpu": ([], [], on_gpu),
    "gpu-multiprocess": ([], MULTIPROCESS, on_gpu),
}


Served = collections.namedtuple("Served", "target answers while_serving talked")


@pytest.fixture(scope="module", params=[pytest.param(it[:2], id=name, marks=it[2]) for name, it in SERVERS.items()])
def served(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("live") / "run"
    with recorded_server(target, *request.param) as port:
        talked, answers = talkers(port), crowd(port)
        while_serving = trace_json("show", target)[1]
    return Served(target, answers, while_serving, talked)


def test_the_run_had_all_that_makes_replay_hard(served):
    target, answers = served[:2]
    schedules = [it.event for it in events_of(target, ev.Schedule)]
    names = {it.event.name for it in events_of(target, ev.Answer)}
    new_starts = [it.num_computed_tokens[it.req_ids.index(new)] for it in schedules for new in it.new_req_ids]
    assert max(len(it.req_ids) for it in schedules) >= 3
    assert any(it.preempted_req_ids for it in schedules)
    assert max(new_starts) >= 16, "no prefix hit"
    assert any(len(tokens) > 1 for it in events_of(target, ev.ModelOutput) for tokens in it.event.token_ids)
    assert {ev.GRAMMAR_READY, ev.GRAMMAR_ACCEPT} <= names
    assert trace_json("show", target)[1]["aborts"] >= 4
    assert json.loads(answers["json schema"].text)["city"] in ("Paris", "Rome")
    assert "Paris" in answers["unshared"].text


def test_it_is_exported_as_a_scenario_in_which_a_plain_request_gets_its_recorded_tokens(served, session, tmp_path):
    assert session.export(served[0], tmp_path / "it.toml", to="scenario").faithful
    session.replay(tmp_path / "it.toml", output=tmp_path / "again")
    recorded, again = (vllm_trace.open_trace(it) for it in (served[0], tmp_path / "again"))
    assert vllm_trace.summarize(again).requests == vllm_trace.summarize(recorded).requests
    ids = vllm_trace.summarize(recorded).requests
    same = [
        it
        for it in ids
        if len({tuple(vllm_trace.find_request(t, it).output_token_ids) for t in (recorded, again)}) == 1
    ]
    assert len(same) > len(ids) / 2


def test_a_trace_opens_while_it_is_recorded_and_is_packed_afterwards(served):
    target, while_serving = served.target, served.while_serving
    assert while_serving["ended"] == "recording"
    assert while_serving["steps"] > 0
    assert trace_json("show", target)[1]["ended"] == "clean"
    assert list(target.glob("engine-0/*.arrow"))
    assert not list(target.glob("engine-0/*.spool"))
    assert target.with_suffix(".log").read_text().count("vllm-trace: recording the engine") == 1
    assert "follower" not in target.with_suffix(".log").read_text()
    assert API_KEY not in repr(events_of(target))


@pytest.mark.parametrize("seed", in_ci(["0", "1", "4242"], "4242"))
def test_the_replay_is_exact_under_any_hash_seed(served, seed):
    target = served[0]
    code, result = trace_json("replay", target, env={"PYTHONHASHSEED": seed})
    assert (code, result["exact"], result["findings"]) == (0, True, []), result["reason"]
    assert result["worker"], result["warnings"]
    assert result["steps"] == len(events_of(target, ev.Schedule))


def test_the_replayed_model_gets_the_live_ids_positions_and_slots(served):
    if not served[0].with_suffix(".inputs").exists():
        pytest.skip("a GPU's model can't be watched")
    assert_the_replayed_model_gets_what_the_live_one_got(served[0])


def test_show_gives_the_tokens_that_the_clients_received(served):
    target, answers = served[:2]
    for name, answer in answers.items():
        shown = trace_json("show", target, "--request", answer.id)[1]
        assert shown["prompt_token_ids"] == answer.prompt
        if name.startswith("hangs up"):
            assert shown["output_token_ids"][: len(answer.tokens)] == answer.tokens
            assert shown["finish_reason"] == "abort"
        else:
            assert (shown["output_token_ids"], shown["finish_reason"]) == (answer.tokens, answer.finish_reason)


def test_the_viewer_finds_each_request_by_the_id_that_its_client_saw(served, session):
    target, answers = served[:2]
    with filled(Subject(str(target)), session.fill) as journal:
        for answer in answers.values():
            (lane,) = journal.search(answer.id, 9)
            held = [state for _, _, state in journal.changes(lane.life) if "status" in state]
            assert held[0]["num_prompt_tokens"] == len(answer.prompt)


def test_an_altered_token_or_block_diverges_at_its_step(served, session, tmp_path):
    def delivered_late(stamped):
        return stamped.step > 10 and isinstance(stamped.event, ev.Output) and stamped.event.token_ids

    def new_block(stamped):
        return stamped.step > 10 and isinstance(stamped.event, ev.Schedule) and any(stamped.event.block_ids)

    def bump(numbers):
        numbers[0] += 1

    output = next(filter(delivered_late, events_of(served[0])))
    request_id = output.event.req_ids[0]
    token_step = altered(
        served[0],
        tmp_path / "token",
        lambda it: it.step == output.step and isinstance(it.event, ev.ModelOutput) and request_id in it.event.req_ids,
        lambda event: bump(event.sampled()[request_id]),
    )
    block_step = altered(served[0], tmp_path / "block", new_block, lambda it: bump(next(filter(None, it.block_ids))[0]))
    for name, step in (("token", token_step), ("block", block_step)):
        result = session.replay(tmp_path / name)
        assert (result.exit_code, result.exact, result.diverged_at) == (125, False, step), result.reason


@every_release
def test_on_any_release_each_request_gets_its_recorded_tokens(served, session, tmp_path, release):
    assert_it_gives_the_recorded_tokens(session, served[0], release, tmp_path / "trace")


def test_patched_code_that_schedules_otherwise_gives_each_request_its_recorded_tokens(served, session, tmp_path):
    target, answers = served[:2]
    release = trace_json("show", target)[1]["vllm"].partition("+")[0]
    patch = make_patch(tmp_path, release, SCHEDULER, with_a_budget_of(9))
    result = session.replay(target, patches=[patch], output=tmp_path / "guided")
    assert (result.outcome, result.exact, result.baseline.exact) == ("clean", False, True), result.reason
    for name, answer in answers.items():
        shown = trace_json("show", tmp_path / "guided", "--request", answer.id)[1]
        assert shown["output_token_ids"][: len(answer.tokens)] == answer.tokens, name
        assert shown["finish_reason"] == (answer.finish_reason or "abort"), name


def test_an_operator_finds_a_request_by_its_text_its_time_and_its_latency(served):
    target, answers = served[:2]
    (found,) = trace_json("show", target, "--find", "the capital of france is")[1]["requests"]
    assert (found["client_id"], found["output_text"]) == (answers["unshared"].id, answers["unshared"].text)
    assert found["id"] in [it["id"] for it in trace_json("show", target, "--at", found["arrived"])[1]["requests"]]
    every = trace_json("show", target, "--slowest", 20)[1]["requests"]
    assert [it["ended_by"] for it in every].count("a disconnect") == 4
    assert [it["seconds"]["total"] for it in every] == sorted((it["seconds"]["total"] for it in every), reverse=True)
    assert "KV blocks" in {delay["reason"] for it in every for delay in it["held_back_by"]}


def test_a_what_if_gives_each_request_that_ran_to_its_end_the_same_tokens(served, session, tmp_path):
    result = session.what_if(served[0], {"max_num_seqs": 2}, output=tmp_path / "what if")
    assert result.outcome == "clean", result.reason
    then, now = (
        vllm_trace.find_requests(vllm_trace.open_trace(it), slowest=20) for it in (served[0], tmp_path / "what if")
    )
    ended = {it.id: it.output_token_ids for it in then.requests if it.finish_reason != "abort"}
    assert len(ended) == 8 and ended == {it.id: it.output_token_ids for it in now.requests if it.id in ended}


def choices_of(trace, response_id):
    last = request_by_id(trace, response_id)
    return [request_by_id(trace, it) for it in sorted([*last.siblings, last.id])]


def test_the_trace_has_the_text_that_each_client_got(served):
    trace = vllm_trace.open_trace(served.target)
    shown = {name: choices_of(trace, response_id) for name, (response_id, _) in served.talked.items()}
    for name in ("stops", "stops streaming", "two"):
        assert [it.client_text for it in shown[name]] == served.talked[name][1], name
    assert [it.client_text for it in shown["stops"] + shown["stops streaming"]] == [" four fo", " four four, and"]
    assert [it.ended_by for it in shown["stops"] + shown["two leave"]] == ["a stop string", *["a disconnect"] * 2]
    for request, read in zip(shown["two leave"], served.talked["two leave"][1], strict=False):
        assert read and request.client_text.startswith(read)


def test_the_frontend_is_replayed_to_that_text(served, session):
    result = session.replay(served.target, worker=False)
    assert (result.outcome, result.clients, result.warnings) == ("clean", 12, ()), result.reason
    assert "gave 12 clients the recorded text" in result.reason


def test_a_patch_to_the_detokenizer_is_judged_by_the_clients_text(served, session, tmp_path):
    release, file = vllm_trace.open_trace(served.target).vllm, "vllm/v1/engine/detokenizer.py"
    patch = make_patch(tmp_path, release, file, ("[:truncate_to]", "[: truncate_to + 1]"))
    result = session.replay(served.target, patches=[patch], worker=False)
    assert (result.outcome, result.failure.rule) == ("failed", streams.TEXT.words), result.reason


def test_a_client_that_we_fail_to_replay_is_not_called_clean(served, session, tmp_path):
    release, file = vllm_trace.open_trace(served.target).vllm, "vllm/v1/engine/detokenizer.py"
    patch = make_patch(tmp_path, release, file, ("[:truncate_to]", '[: __import__("absent_package") and truncate_to]'))
    result = session.replay(served.target, patches=[patch], worker=False)
    assert (result.outcome, "clients could not be replayed" in result.reason) == ("unknown", True), result.reason


def test_a_text_that_comes_out_otherwise_is_not_judged(served, session, tmp_path):
    def is_an_end(it):
        return isinstance(it.event, ev.Note) and it.event.name == ev.CLIENT_ENDED

    altered(served.target, tmp_path / "run", is_an_end, lambda it: it._replace(fields={**it.fields, "crc32": 0}))
    result = session.replay(tmp_path / "run", worker=False)
    assert (result.outcome, result.clients) == ("clean", 0)
    assert "comes out otherwise" in result.warnings[0].message

    raised = ev.Note(ev.FRONTEND_RAISED, None, {"type": "KeyError", "message": "7", "traceback": []})
    altered(served.target, tmp_path / "raised", is_an_end, lambda it: raised)
    result = session.replay(tmp_path / "raised", worker=False)
    assert (result.outcome, "The recorded frontend raised KeyError" in result.reason) == ("unknown", True)


def test_redaction_leaves_nothing_of_the_frontends_notes(served, session, tmp_path):
    assert session.redact(served.target, tmp_path / "copy").proven
    notes = [it.event for it in events_of(tmp_path / "copy", ev.Note) if it.event.name == ev.CLIENT_ENDED]
    assert (len(notes), {len(it.fields) for it in notes}) == (14, {0})
    assert "ur, a" not in repr(events_of(tmp_path / "copy"))
