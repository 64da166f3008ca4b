"""Credentials never reach a trace, and redaction keeps no number that it doesn't know to be harmless."""

import copy

from tests.support import events_of, write_trace
from tests.support.recorded_setups import assert_replays_exactly, setup_trace_fixture  # noqa: F401
from vllm_trace.traces import events as ev
from vllm_trace.traces.redaction.redactor import Redactor

KEY = 8_675_309_421


def test_no_key_and_no_foreign_variable_is_written(session, setup_trace):
    trace = setup_trace("credentials")
    config = trace.header["config"]["fields"]
    assert [it for it in (str(KEY), "in-clear") if it in repr(list(trace.events()))] == []
    assert config["watermark_config"]["fields"]["context_width"] == 4
    assert config["additional_config"]["buffer_size"] == 4096
    assert "DB_PASS" in config["parallel_config"]["fields"]["ray_runtime_env"]["env_vars"]
    assert_replays_exactly(session, trace)


def test_redaction_cleans_a_trace_that_was_written_with_them(session, setup_trace, tmp_path):
    start, *rest = setup_trace("credentials").events()
    header = copy.deepcopy(start.event.fields)
    config = header["config"]["fields"]
    config["watermark_config"]["fields"]["key"] = KEY
    config["parallel_config"]["fields"]["ray_runtime_env"]["env_vars"]["DB_PASS"] = "in-clear"
    large = {"$": "int", "value": hex(KEY * 2**32)}
    unheard_of = {"licence": KEY, "tenant": float(KEY), "badge": large, "banned_tokens": [KEY], "codes": {"a": KEY}}
    unheard_of["input_ids"] = [KEY]
    config["model_config"]["fields"]["hf_config"]["fields"].update(unheard_of)
    header["derived"]["cache_config"]["tenant"] = header["settings"]["scheduler.tenant"] = KEY
    header["environment"]["VLLM_TENANT"] = "867530"
    write_trace(tmp_path / "old", [start._replace(event=ev.Start(header)), *rest])
    done = session.redact(tmp_path / "old", tmp_path / "copy")
    assert done.proven, done.reason
    left = repr(events_of(tmp_path / "copy"))
    assert [it for it in ("867530", hex(KEY), "in-clear", "DB_PASS") if it in left] == []


def test_of_an_unknown_answer_no_number_is_left():
    fields = {"args": [[501, 502]], "value": [503, {"a": 504}], "edits": {"tenant": 505, "max_tokens": 7}}
    redacted = Redactor().redact(ev.Answer("connector.get_stored_tokens", None, fields)).fields
    assert (redacted["value"][0], *redacted["value"][1].values(), "args" in redacted) == (0, 0, False)
    assert redacted["edits"] == {"tenant": 0, "max_tokens": 7}
