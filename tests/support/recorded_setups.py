"""The streams of programs/setups.py, recorded once for all the tests that look at them."""

import functools

import pytest

import vllm_trace
from tests.support import NEWEST, record_script

SETUPS = [
    *("credentials", "kv_events", "junction", "multi_connector", "nixl_producer", "prefill_hold", "early_resume"),
    *("logprobs", "kv_checksums", "deliberate_pause", "survived_fault", "salts_and_embeddings", "asleep", "draining"),
    "encoder_cache_connector",
]


@functools.cache
def _recorded(folder):
    target = folder / "setups"
    done = record_script(NEWEST, target, "setups.py", *SETUPS)
    assert done.returncode == 0, done.stderr
    return target, done


@pytest.fixture(name="setup_trace")
def setup_trace_fixture(tmp_path_factory):
    """Gives the trace of the named set-up."""
    target, _ = _recorded(tmp_path_factory.getbasetemp())
    return lambda name: vllm_trace.open_trace(target, str(SETUPS.index(name)))


def assert_replays_exactly(session, trace, **options):
    result = session.replay(trace, **options)
    assert (result.outcome, result.exact) == ("clean", True), result.reason
    return result
