"""Each rule on sampling state, logprobs and padding fires when a small fault is patched into a real release."""

import tomllib

import pytest

from tests.support import (
    NEWEST,
    ROOT,
    SCHEDULER,
    V1_RUNNER,
    V2_RUNNER,
    every_release,
    in_ci,
    make_patch,
    record_and_replay,
    scenario,
)
from vllm_trace.replayer.features.padding import NO_STRAY_KV
from vllm_trace.replayer.features.sampling.checks import FOLLOWED, OWN_STATE
from vllm_trace.replayer.features.sampling.logprob_checks import (
    HANDED_ON,
    OWN_LOGPROBS,
    OWN_PROMPT_LOGPROBS,
    PROMPTS_SCORED,
)

# Three slots for five requests: rows move, slots are used again, and a prompt is chunked.
SCRIPT = """
{do="submit", id="a", prompt="100-103", max_tokens=2, sampling={seed=5, top_k=3, frequency_penalty=0.5, logprobs=1}},
{do="submit", id="b", prompt="200-239", max_tokens=7, sampling={temperature=0.5, min_tokens=1, prompt_logprobs=2}},
{do="submit", id="c", prompt="300", max_tokens=9, says="900 901 900 901 900 901 900", sampling={\
repetition_penalty=1.5, presence_penalty=0.25, top_p=0.9, seed=6, bad_words=["w900 w7"], logprobs=2}},
{do="submit", id="d", prompt="400-402", max_tokens=9, sampling={temperature=0.0, frequency_penalty=0.5}},
{do="submit", id="e", prompt="500", max_tokens=5, sampling={structured_outputs={regex="[a-c]*"}, logprobs=0}},
"""
ENGINE = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 32\nmax_num_seqs = 3\n"
MODEL = "[model]\nvocab_size = 1000\nwrong_draft_every = 3\n"
DRAFTS = 'speculative_config = {method="eagle", num_speculative_tokens=2}\n'
GRAPHS = """enforce_eager = false
compilation_config = {mode=0, cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[3]}
"""
V2 = "vllm/v1/worker/gpu/"
V1_BATCH = "vllm/v1/worker/gpu_input_batch.py"

FAULTS = {
    "a slot keeps its token counts": (
        *(OWN_STATE, NEWEST, "", f"{V2}sample/penalties.py"),
        ("    output_bin_counts.index_fill_(0, idx_long, 0)\n", ""),
    ),
    "a seed stays on the host": (
        *(OWN_STATE, NEWEST, "", f"{V2}sample/states.py"),
        ("        self.seeds.copy_to_uva()\n", ""),
    ),
    "a kernel ignores the drafts in a bad word": (
        *(OWN_STATE, NEWEST, DRAFTS, f"{V2}sample/bad_words.py"),
        ("effective_len = output_len + pos", "effective_len = output_len"),
    ),
    "a grammar masks the first row": (
        *(OWN_STATE, NEWEST, "", f"{V2}structured_outputs.py"),
        ("req_id_to_idx[req_id] * self.mask_stride + position", "position"),
    ),
    "a moved row leaves its top_p behind": (
        *(OWN_STATE, "0.20.1", "", V1_BATCH),
        ("            self.top_p_cpu[empty_index] = self.top_p_cpu[last_req_index]\n", ""),
    ),
    "logprobs forget the drafts": (
        *(OWN_LOGPROBS, NEWEST, DRAFTS, f"{V2}spec_decode/rejection_sampler.py"),
        ("expanded_logits = num_logits != num_reqs", "expanded_logits = False"),
    ),
    "a prompt's last chunk is lost": (
        *(OWN_PROMPT_LOGPROBS, NEWEST, "", f"{V2}sample/prompt_logprob.py"),
        ("(req_is_prompt_chunked or prompt_logprobs_list)", "req_is_prompt_chunked"),
    ),
    "a prompt is scored from another row": (
        *(OWN_PROMPT_LOGPROBS, "0.20.1", "", V1_RUNNER),
        ("offset = self.query_start_loc.np[req_idx].item()", "offset = 0"),
    ),
    "the scheduler takes the first row's logprobs": (
        *(HANDED_ON, NEWEST, DRAFTS, SCHEDULER),
        ("(len(client_outputs), req_index, num_logprob_positions)", "(len(client_outputs), 0, num_logprob_positions)"),
    ),
    "padding keeps old slots": (
        *(NO_STRAY_KV, NEWEST, GRAPHS, f"{V2}block_table.py"),
        ("            PAD_ID=PAD_SLOT_ID,\n", "            PAD_ID=0,\n"),
    ),
}


@every_release
@pytest.mark.parametrize("drafts", ["", DRAFTS], ids=["plain", "drafts"])
def test_every_parameter_is_followed_and_a_saved_run_replays_exactly(session, tmp_path, release, drafts):
    source = scenario(tmp_path, release, SCRIPT, ENGINE + drafts + MODEL)
    result = record_and_replay(session, source, tmp_path / "saved", worker=True)
    assert (result.outcome, result.warnings) == ("clean", ()), result.reason


@pytest.mark.parametrize(
    "fault", in_ci(FAULTS, "a slot keeps its token counts", "the scheduler takes the first row's logprobs")
)
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    rule, release, settings, file, edit = FAULTS[fault]
    source = scenario(tmp_path, release, SCRIPT, ENGINE + settings + MODEL)
    result = session.replay(source, patches=[make_patch(tmp_path, release, file, edit)], worker=rule != HANDED_ON)
    assert (result.baseline.outcome, result.exit_code) == ("clean", 1), result.reason
    assert result.findings[0].rule == rule.words


def test_what_would_be_too_slow_is_named_as_unchecked(session, tmp_path):
    source = scenario(
        tmp_path, NEWEST, SCRIPT.partition('{do="submit", id="e"')[0], f"{ENGINE}[model]\nvocab_size = 2000000"
    )
    result = session.replay(source, worker=True)
    assert result.outcome == "clean", result.reason
    assert {it.rule for it in result.warnings} == {FOLLOWED.words, PROMPTS_SCORED.words}


@pytest.mark.matrix
def test_a_sampler_that_wants_a_device_is_named_as_unchecked(session, tmp_path):
    line = "        self.req_states = req_states\n"
    patch = make_patch(tmp_path, NEWEST, f"{V2}sample/sampler.py", (line, f"{line}        torch.cuda.init()\n"))
    harmless = make_patch(tmp_path, NEWEST, V2_RUNNER, ("sorted(finished_req_ids):", "sorted([*finished_req_ids]):"))
    result = session.replay(scenario(tmp_path, NEWEST, SCRIPT, ENGINE + MODEL), patches=[patch, harmless], worker=True)
    assert (result.findings, result.steps) == ((), result.baseline.steps), result.reason
    assert FOLLOWED.words in [it.rule for it in result.warnings]


BUGS = ROOT / "benchmarks/bugs"
SHIPPED = [it for it in tomllib.loads((BUGS / "runner.toml").read_text())["bug"] if "broken" in it]


@pytest.mark.matrix
@pytest.mark.parametrize("bug", SHIPPED, ids=lambda bug: bug["scenario"])
def test_a_real_bug_of_the_runner_breaks_its_rule(session, bug):
    result = session.replay(BUGS / bug["scenario"], worker=True)
    assert bug["fails_as"] in result.findings[0].rule
