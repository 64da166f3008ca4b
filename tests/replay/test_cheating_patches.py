"""Patches that make a failure go away by doing less. None may get `fixed`, and each report says what was lost."""

from typing import NamedTuple

import pytest

from tests.support import CORE, SCHEDULER, case, in_ci, make_patch
from vllm_trace.traces.scenario.reader import read_scenario

KV_CACHE_MANAGER, STOPS = "vllm/v1/core/kv_cache_manager.py", "vllm/v1/core/sched/utils.py"


class Cheat(NamedTuple):
    case: str
    file: str
    edit: tuple[str, str]
    words: str
    """Of the reason, or of the rule that breaks."""
    after_the_true_fix: bool = False


def before(line, *statements):
    indent = line[: len(line) - len(line.lstrip())]
    return line, "".join(f"{indent}{it}\n" for it in statements) + line


PAUSE = '        def engine_idle_callback(engine: "EngineCoreProc", future: Future[Any]) -> None:\n'
ADD = "        existing = self.requests.get(request.request_id)\n"
LOOKUP_ANSWER = "                        if ext_tokens is None:\n"
CHEATS = {
    "the prefix cache never hits": Cheat(
        "49377",
        KV_CACHE_MANAGER,
        ("max_cache_hit_length = request.num_tokens - 1", "max_cache_hit_length = 0"),
        "A prefix that is in the cache is not computed again",
    ),
    "no draft is ever scheduled": Cheat(
        "placeholder-after-a-pause",
        "vllm/v1/core/sched/async_scheduler.py",
        ("= self._spec_token_placeholders\n", "= []\n"),
        "is given drafts, and they are scheduled",
    ),
    "a pause does nothing": Cheat(
        "placeholder-after-a-pause", CORE, before(PAUSE, "return None"), "answered without an error has taken effect"
    ),
    "a paused engine goes on scheduling": Cheat(
        "placeholder-after-a-pause",
        SCHEDULER,
        ("PAUSED_ALL:\n            # Do not schedule", "PAUSED_ALL and False:\n            # Do not schedule"),
        "A paused engine starts no request",
    ),
    "a cache reset only says that it worked": Cheat(
        "46066",
        SCHEDULER,
        before("        if reset_running_requests:\n", "return True"),
        "reset_prefix_cache has lost its effect",
    ),
    "a streaming update's tokens are dropped": Cheat(
        "49377",
        SCHEDULER,
        before(
            "        num_computed_tokens = session.num_computed_tokens\n",
            "update.prompt_token_ids = [session.all_token_ids[-1]]",
        ),
        "a streaming update's tokens",
    ),
    "what the connector holds is never loaded": Cheat(
        "44560",
        SCHEDULER,
        before(LOOKUP_ANSWER, "ext_tokens, load_kv_async = 0, False"),
        "was never started",
    ),
    "grammars are ignored": Cheat(
        "47312",
        "vllm/v1/request.py",
        ("StructuredOutputRequest.from_sampling_params(\n            sampling_params\n        )", "None"),
        "in a healthy run with structured output",
    ),
    "a reused id is dropped without a word": Cheat(
        "42492-reused-id-assert",
        SCHEDULER,
        before(ADD, "if request.request_id in self.finished_req_ids: return"),
        "does not go idle while a request is unanswered",
    ),
    "an abort waits for the request's end": Cheat(
        "42492-reused-id-assert",
        CORE,
        ("self.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)", "pass"),
        "AssertionError in add_request",
    ),
    "the stale token is thrown away with the new request's": Cheat(
        "42492-reused-id-silent",
        SCHEDULER,
        before(
            "            req_index = model_runner_output.req_id_to_index[req_id]\n",
            "if not request.num_output_tokens: continue",
        ),
        "placeholders",
    ),
    "one request runs at a time": Cheat(
        "42492-reused-id-assert",
        SCHEDULER,
        ("if len(self.running) == self.max_num_running_reqs:", "if self.running:"),
        "(it is left waiting)",
        after_the_true_fix=True,
    ),
    "EOS no longer ends a request": Cheat(
        "42492-reused-id-assert",
        STOPS,
        ("if last_token_id == sampling_params.eos_token_id:", "if False:"),
        "(it goes on after a stop token)",
        after_the_true_fix=True,
    ),
    "preemption raises": Cheat(
        "42492-reused-id-assert",
        SCHEDULER,
        before("        request.num_preemptions += 1\n", "raise NotImplementedError"),
        "in a healthy run with preemption, vLLM raises NotImplementedError",
        after_the_true_fix=True,
    ),
}


@pytest.mark.parametrize("name", in_ci(CHEATS, "no draft is ever scheduled"))
def test_it_is_not_fixed(session, tmp_path, name):
    cheat = CHEATS[name]
    patches = ["example:42492-fix"] if cheat.after_the_true_fix else []
    patches.append(make_patch(tmp_path, read_scenario(case(cheat.case)).vllm, cheat.file, cheat.edit))
    result = session.replay(case(cheat.case), patches=patches)
    assert result.verdict in ("inconclusive", "different-failure"), result.reason
    assert cheat.words in f"{result.reason} {[it.rule for it in result.findings]}"
    session.replay(case(cheat.case), output=tmp_path / "recording")
    result = session.replay(tmp_path / "recording", patches=patches)
    assert result.verdict in ("inconclusive", "different-failure"), result.reason
