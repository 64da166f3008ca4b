"""vLLM's own connectors, and ones that use the newest parts of its interface, replay without them."""

import pytest

import vllm_trace
from tests.support.recorded_setups import assert_replays_exactly, setup_trace_fixture  # noqa: F401
from vllm_trace.traces import events as ev


def answers(trace, name):
    return [it.event for it in trace.events() if isinstance(it.event, ev.Answer) and it.event.name == name]


@pytest.mark.matrix
def test_any_attribute_that_a_connector_sets_on_a_request_is_set_again(session, setup_trace):
    trace = setup_trace("junction")
    assert answers(trace, ev.LOOKUP)[0].fields["edits"]["shared_prefix_boundary"] == 32
    (state,) = session.states(trace, step=1)
    assert state.requests["junction"]["shared_prefix_boundary"] == 32


def test_a_multi_connector_loads_asynchronously(session, setup_trace):
    trace = setup_trace("multi_connector")
    assert answers(trace, "connector.get_loaded_kv_cache_group_ids_for_prefix")
    assert_replays_exactly(session, trace)


def test_nixl_keeps_its_traits_and_its_cuts_of_tokens_embeddings_and_hashes(session, setup_trace):
    trace = setup_trace("nixl_producer")
    assert trace.header["connector"]["traits"]["has_unordered_loads"]
    assert [it.fields["value"] for it in answers(trace, "connector.supports_checkpoint")] == [True]
    edits = {it.request_id: it.fields.get("edits") for it in answers(trace, "connector.on_new_request")}
    assert edits["embeds"]["lengths"]["prompt_embeds"] == edits["tokens"]["lengths"]["prompt_token_ids"] == 31
    assert edits["tokens"]["lengths"]["block_hashes"] == 1
    assert_replays_exactly(session, trace)


def test_kv_checksums_pass_and_fail_as_they_did_also_from_a_checkpoint(session, setup_trace, tmp_path):
    trace = setup_trace("kv_checksums")
    reasons = [vllm_trace.find_request(trace, it).finish_reason for it in ("load good", "load bad")]
    assert reasons == ["length", "error"]
    assert_replays_exactly(session, trace, output=tmp_path / "saved", checkpoint_every=3)
    assert assert_replays_exactly(session, tmp_path / "saved", from_step=4).first_step == 4


def test_an_encoder_cache_connector_gives_its_answers_again_also_from_a_checkpoint(session, setup_trace, tmp_path):
    trace = setup_trace("encoder_cache_connector")
    assert [it.fields["value"] for it in answers(trace, "ec_connector.has_cache_item")][:2] == [True, False]
    assert_replays_exactly(session, trace, output=tmp_path / "saved", checkpoint_every=1)
    assert assert_replays_exactly(session, tmp_path / "saved", from_step=2).first_step == 2


def test_they_survive_redaction(session, setup_trace, tmp_path):
    for name in ("junction", "multi_connector", "nixl_producer", "encoder_cache_connector"):
        done = session.redact(setup_trace(name), tmp_path / name)
        assert done.proven, (name, done.reason)
