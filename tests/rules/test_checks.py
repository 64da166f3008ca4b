"""Each rule fires when a fault of its kind is patched into a real release, and not without that patch."""

import importlib
import pkgutil
import re

import pytest

from tests.support import ASYNC_SCHEDULER, ROOT, SCHEDULER, in_ci, make_patch, scenario, trace_json
from vllm_trace.replayer.checks import (
    bounds,
    content,
    ends,
    heuristics,
    ledger,
    lifetime,
    stall,
)
from vllm_trace.replayer.compare import joined
from vllm_trace.replayer.drivers import scripted as script
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features import kv_connector
from vllm_trace.replayer.run.ranks import checks as of_ranks

RELEASE = "0.20.1"
KV_UTILS, POOL = "vllm/v1/core/kv_cache_utils.py", "vllm/v1/core/block_pool.py"
SCRIPT = """
{do="submit", id="a", prompt="100-139", max_tokens=6},
{do="submit", id="b", prompt="200-219", max_tokens=30},
{do="submit", id="c", prompt="116-131 7", max_tokens=6},
{do="step", times=5},
{do="submit", id="d", prompt="100-131 9", max_tokens=40},
{do="step", times=9},
{do="abort", id="b"},
"""
ENGINE = "[engine]\nasync_scheduling = true\nmax_num_batched_tokens = 32\nmax_num_seqs = 2\nmax_model_len = 64"
FREE = "        self.kv_cache_manager.free(request)\n        del self.requests[request.request_id]\n"
DELIVER = "                        new_token_ids=new_token_ids,\n"
ADMIT = "            self._enqueue_waiting_request(request)\n            self.requests[request.request_id] = request\n"
SCHEDULE = "        self.kv_cache_manager.new_step_starts()\n"

TOUCH = "                self.free_block_queue.remove(block)\n"
COUNT = "            num_scheduled_tokens[request_id] = num_new_tokens\n            token_budget -= num_new_tokens\n"


def on_admission(line):
    return SCHEDULER, ADMIT, f"{ADMIT}            {line}\n"


def at_each_step(line):
    return SCHEDULER, SCHEDULE, f"{SCHEDULE}        {line}\n"


FAULTS = {
    "the client gets another token": (content.SAMPLED, SCHEDULER, DELIVER, "new_token_ids=[5] * len(new_token_ids),\n"),
    "a block's hash ignores its prefix": (
        content.OWN_KV,
        KV_UTILS,
        "hash_function((parent_block_hash,",
        "hash_function((0,",
    ),
    "the prompt is changed": (content.OWN_TOKENS, *on_admission("request._all_token_ids[3] = 5")),
    "a placeholder is in the prompt": (content.VALID_IDS, *on_admission("request._all_token_ids[3] = -1")),
    "an abort is ignored": (lifetime.OVER, SCHEDULER, "request_ids = set(request_ids)", "request_ids = set()"),
    "blocks are never freed": (ledger.REFERENCES, SCHEDULER, FREE, FREE.splitlines(True)[1]),
    "a request is never dropped": (ledger.IDLE, SCHEDULER, FREE, FREE.splitlines(True)[0]),
    "a prefix hit takes no reference": (ledger.REFERENCES, POOL, f"{TOUCH}            block.ref_cnt += 1\n", TOUCH),
    "a request is queued twice": (ledger.QUEUES, *on_admission("self.waiting.add_request(request)")),
    "placeholders are never taken back": (ledger.PLACEHOLDERS, ASYNC_SCHEDULER, "-= len(new_token_ids)", "-= 0"),
    "max_tokens is off by one": (bounds.MAX_TOKENS, *on_admission("request.max_tokens += 1")),
    "max_model_len is ignored": (bounds.MODEL_LENGTH, *at_each_step("self.max_model_len = 70")),
    "the budget is too large": (
        bounds.TOKEN_BUDGET,
        *at_each_step("token_budget = self.max_num_scheduled_tokens = 33"),
    ),
    "too many requests run": (bounds.SEQUENCES, *at_each_step("self.max_num_running_reqs = 3")),
    "no token is scheduled": (bounds.POSITIVE, SCHEDULER, f"\n{COUNT}", f"\n{COUNT}".replace("] = ", "] = 0 * ")),
    "a request is never queued": (stall.LOST, SCHEDULER, ADMIT, ADMIT.splitlines(True)[1]),
    "nothing is admitted": (stall.STUCK, *at_each_step("self.max_num_running_reqs = 0")),
    "a prefill starts over": (stall.LIVELOCK, *at_each_step("for it in self.running: it.num_computed_tokens = 0")),
}


@pytest.mark.parametrize("fault", in_ci(FAULTS, "a block's hash ignores its prefix"))
def test_a_fault_breaks_its_rule(session, tmp_path, fault):
    rule, file, *edit = FAULTS[fault]
    source = scenario(tmp_path, RELEASE, SCRIPT, ENGINE)
    result = session.replay(source, patches=[make_patch(tmp_path, RELEASE, file, edit)], bisect=True)
    assert (result.baseline.outcome, result.exit_code, result.verdict) == ("clean", 1, None), result.reason
    # A request that passes a limit has first failed to end at it.
    expected = [ends.ENDS, rule] if rule in (bounds.MAX_TOKENS, bounds.MODEL_LENGTH) else [rule]
    broken = list(dict.fromkeys((it.kind, it.rule) for it in result.findings))
    assert broken[: len(expected)] == [(it.kind, it.words) for it in expected]
    assert result.bisect.first_bad_step == result.findings[0].step


@pytest.mark.matrix
def test_a_rare_audit_still_finds_the_first_bad_step(session, tmp_path):
    rule, file, *edit = FAULTS["blocks are never freed"]
    patch = make_patch(tmp_path, RELEASE, file, edit)
    small, large = (
        session.replay(
            scenario(tmp_path, RELEASE, SCRIPT, f"{ENGINE}\nnum_gpu_blocks_override = {blocks}"), patches=[patch]
        )
        for blocks in (64, 20000)
    )
    assert (large.failure.rule, large.failure.step) == (rule.words, small.failure.step)


@pytest.mark.matrix
def test_a_step_that_never_returns_is_a_stall_and_its_recording_hangs_again(tmp_path):
    spin = f"{SCHEDULE}        while len(self.requests) == 4:\n            pass\n"
    patch = make_patch(tmp_path, RELEASE, SCHEDULER, (SCHEDULE, spin))
    source, soon = scenario(tmp_path, RELEASE, SCRIPT, ENGINE), {"VLLMTRACE_STEP_SECONDS": "1"}
    for arguments in ([source, "-o", tmp_path / "hung"], [tmp_path / "hung"]):
        code, result = trace_json("replay", *arguments, "--patch", patch, env=soon)
        assert (code, result["failure"]["rule"], result["failure"]["step"]) == (1, stall.RETURNS.words, 6)
        assert f"still in schedule ({SCHEDULER}:" in result["failure"]["message"]


def test_a_transfer_for_a_reused_id_is_a_lifetime_fault(session, tmp_path):
    """The engine forgets the first `a` when its load is reported, and its save then fits the second."""
    lines = """
    {do="submit", id="a", prompt="100-131 7", kv_load=32, kv_save=true},
    {do="submit", id="b", prompt="200-203", max_tokens=30},
    {do="step"}, {do="abort", id="a"}, {do="kv_done", loaded=["a"]}, {do="step"},
    {do="submit", id="a", prompt="300-303", max_tokens=1, kv_save=true}, {do="step", times=2},
    """
    result = session.replay(scenario(tmp_path, RELEASE, lines))
    assert [it.rule for it in result.findings][:2] == [
        kv_connector.BLOCKS_IN_USE.words,
        kv_connector.OWN_TRANSFER.words,
    ]


def test_starvation_is_only_a_warning(session, tmp_path):
    late = '{{do="submit", id="vip-{}", prompt="200-203", max_tokens=250}}, {{do="step", times=240}},'
    lines = late.format("first") + '{do="submit", id="poor", prompt="100-103", priority=1},'
    lines += "".join(late.format(number) for number in range(7))
    result = session.replay(
        scenario(tmp_path, RELEASE, lines, '[engine]\nscheduling_policy = "priority"\nmax_num_seqs = 1')
    )
    assert (result.exit_code, [(it.rule, it.request) for it in result.warnings]) == (
        0,
        [(heuristics.STARVATION.words, "poor")],
    )


def test_the_docs_list_exactly_the_rules():
    packages = [importlib.import_module(f"vllm_trace.replayer.{it}") for it in ("checks", "features")]
    names = [it.name for package in packages for it in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [script, joined, of_ranks, *map(importlib.import_module, names)]
    values = [it for module in modules for it in vars(module).values()]
    in_tables = [it for table in values if isinstance(table, dict) for it in table.values()]
    defined = [it for it in (*values, *in_tables) if isinstance(it, Rule)]
    rules = {(it.kind, it.words) for it in defined if it.kind != "warning"}
    assert set(re.findall(r"(?m)^\| `(\w+)` \| (.*) \|$", (ROOT / "docs/checks.md").read_text())) == rules
