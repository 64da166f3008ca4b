"""A scenario that would run for ever, or fill the memory, is refused with its size and the limit."""

import json

import pytest

import vllm_trace
from tests.support import TESTS, assert_refused, scenario, trace
from vllm_trace.traces import limits
from vllm_trace.traces.scenario.reader import read_scenario

BILLION = 10**9
LONG = "[engine]\nmax_model_len = 100000000"


def submit(keys="", name="a"):
    return f'{{do="submit", id="{name}", prompt="1-40"{keys and ", "}{keys}}},'


def test_a_huge_prompt_is_refused_with_its_size():
    assert_refused(trace("replay", TESTS / "faults/huge-prompt.toml"), "2,000,000,000 tokens", "limit of 10,000,000")


TOO_LARGE = {
    "says": (submit('says="3-9 1-10000000"'), "", "10,000,007 tokens"),
    "one output": (submit(f"max_tokens={BILLION}"), LONG, "99,999,960 tokens"),
    "one output, under sampling": (submit(f"sampling={{max_tokens={BILLION}}}"), LONG, "99,999,960 tokens"),
    "all outputs": ("".join(submit("max_tokens=9000000", n) for n in range(30)), LONG, "270,000,000 tokens"),
    "the runner's table": (submit(), f"{LONG}\nmax_num_seqs = 1000", "100,000,000,000 tokens"),
    "the logits": (submit(), "[engine]\nmax_num_seqs = 1000\n[model]\nvocab_size = 20000000", "20,000,000,000 tokens"),
    "a block": (submit(), f"[engine]\nblock_size = {BILLION}", "1,000,000,000"),
    "64 bits": (submit(f"max_tokens={2**64}"), "", f"{2**64:,}"),
    "digits": (submit("priority=" + "9" * 5000), "", "thousands of digits"),
}


@pytest.mark.parametrize("what", TOO_LARGE)
def test_a_size_past_its_limit_is_named(tmp_path, what):
    script, rest, size = TOO_LARGE[what]
    with pytest.raises(vllm_trace.InputError, match=f"{size}.* limit"):
        read_scenario(scenario(tmp_path, "0.17.1", script, rest))


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("SCENARIO_REQUESTS", "3 requests"),
        ("WORKLOAD_HASHES", "3 hash ids"),
        ("WORKLOAD_TOKENS", "3 prompt tokens"),
        ("SCENARIO_OUTPUT_TOKENS", "generate 3 tokens"),
    ],
)
def test_workloads_count_together(tmp_path, monkeypatch, limit, words):
    monkeypatch.setattr(limits, limit, 2)
    row = {"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [0]}
    (tmp_path / "load.jsonl").write_text(json.dumps(row))
    line = '{do="load", file="load.jsonl"},'
    assert len(read_scenario(scenario(tmp_path, "0.17.1", line * 2)).script) == 2
    with pytest.raises(vllm_trace.InputError, match=f"{words}, past the limit of 2"):
        read_scenario(scenario(tmp_path, "0.17.1", line * 3))


def test_an_engine_of_a_real_size_is_within_the_limits_when_it_is_full(tmp_path):
    script = "".join(submit("max_tokens=131072", n) for n in range(1024))
    engine = "max_num_seqs = 1024\nmax_model_len = 131072\nnum_gpu_blocks_override = 100000"
    path = scenario(tmp_path, "0.17.1", script, f"[engine]\n{engine}\n[model]\nvocab_size = 262144")
    assert len(read_scenario(path).sends()) == 1024


def test_an_endless_wait_is_refused_long_before_the_limit(session, tmp_path):
    waits = (f"kv_lookup_delay={BILLION}", f'grammar_delay={BILLION}, sampling={{structured_outputs={{regex="a+"}}}}')
    for source in (TESTS / "faults/endless-steps.toml", *(scenario(tmp_path, "0.17.1", submit(it)) for it in waits)):
        with pytest.raises(vllm_trace.InputError, match=r"1,000,000,000 turns .* limit of 1,000,000"):
            session.replay(source)


@pytest.mark.parametrize(
    "script",
    [
        submit(f"max_tokens={BILLION}") + f'{{do="step", times={BILLION}}}',
        submit(f"kv_lookup_delay={BILLION}") + '{do="step", times=1500}, {do="abort", id="a"}',
        submit("kv_lookup_delay=1500") + f'{{do="step", times=1400}}, {{do="drain"}}, {{do="step", times={BILLION}}}',
    ],
    ids=["until idle", "until the abort", "until the lookup"],
)
def test_a_large_number_that_is_never_reached_is_no_obstacle(session, tmp_path, script):
    assert session.replay(scenario(tmp_path, "0.17.1", script)).outcome == "clean"
