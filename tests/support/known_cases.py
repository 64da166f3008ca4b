"""What each case does on each release. The numbers are those of vLLM's public bug reports."""

import re

from packaging.version import Version

from tests.support import case

CLEAN, WARNING, CANNOT_RUN = "clean", "warning", "can't run"

# From which release on a case ends in which way: the first broken check, then the exception's place.
HISTORY = {
    "42492-reused-id-assert": {"0.17": "lifetime, _update_request_with_output", "0.33": "lifetime"},
    "42492-reused-id-silent": {"0.17": "lifetime"},
    "42490-placeholder-reaches-model": {"0.17": "content", "0.31": CLEAN},
    "42760-missing-previous-row": {"0.17": "lifetime, _update_states", "0.19": "lifetime", "0.31": CLEAN},
    "43226-late-kv-transfer": {"0.17": "lifetime, _update_from_kv_xfer_finished"},
    "44560-async-loads-deadlock": {"0.17": "stall", "0.23": CLEAN},
    "47312-grammar-compile-failure": {"0.17": "_create_grammar", "0.26": CLEAN},
    "49377-stale-hash-after-update": {"0.17": "content", "0.32": CLEAN},
    "49674-preemption-cascade": {"0.17": CLEAN, "0.24": WARNING, "0.30": CLEAN},
    "53962-draft-padding-at-limit": {
        "0.17": CANNOT_RUN,
        "0.18": CLEAN,
        "0.25": "bounds, _prepare_inputs",
        "0.28": CLEAN,
    },
    "43226-save-after-a-failed-load": {
        "0.17": "lifetime, _update_from_kv_xfer_finished",
        "0.25": "_update_from_kv_xfer_finished",
    },
    "49439-sessions-deadlock": {"0.17": "stall"},
    "52071-drafts-outrun-their-token": {"0.17": "_build_attention_metadata", "0.34": "bounds, prepare_inputs"},
    "load-is-never-admitted": {"0.17": CLEAN, "0.31": "stall"},
    "session-keeps-its-worker-slot": {"0.17": CLEAN, "0.34": "add_request"},
    "window-loses-its-first-token": {"0.17": "_update_waiting_for_remote_kv", "0.18": "content"},
    "drafts-rejected-twice": {"0.17": "content", "0.19": CLEAN},
    "placeholder-after-a-pause": {"0.17": "content", "0.25": CLEAN},
    "healthy-async-streaming": {"0.17": CLEAN},
    "healthy-preemption": {"0.17": CLEAN},
    "healthy-speculation": {"0.17": CLEAN},
}

# The bundled examples that were tried on their own release only: how each ends, and whether the worker can run.
ON_ONE_RELEASE = {
    "43226-with-lmcache": ("lifetime, _update_from_kv_xfer_finished", True),
    "abort-waits-for-a-handshake": ("waste", True),
    "aborted-choices-keep-their-parent": ("ledger", True),
    "aborted-session-comes-back": ("lifetime", True),
    "closed-session-keeps-its-adapter": ("ledger", True),
    "drains-never-end": ("stall", True),
    "first-stage-gets-no-token": ("content", True),
    "image-prompt-never-fits": ("stall", True),
    "lazy-offloading-never-rests": ("stall", True),
    "lone-prompt-preempts-itself": ("stall", True),
    "mamba-chunk-never-fits": ("stall", True),
    "mamba-decoder-prefills-again": ("waste", True),
    "next-turn-absorbs-a-token-twice": ("content", True),
    "next-turn-loads-a-draft": ("content", True),
    "offload-limit-kills-the-engine": ("_build_partial_tail_store_jobs", True),
    "offload-limit-of-zero": ("bounds", True),
    "padding-enters-the-state": ("content", True),
    "padding-is-cut-by-the-threshold": ("schedule", True),
    "padding-outgrows-the-microbatch": ("stall", True),
    "partial-hit-never-fits": ("stall", True),
    "partial-hit-outruns-the-window": ("truncate_computed_blocks", True),
    "paused-rank-steps-alone": ("stall", True),
    "prompt-restarts-beside-a-session": ("stall", True),
    "push-engines-deadlock": ("stall", True),
    "push-is-aborted": ("stall", True),
    "push-lease-lapses": ("stall", True),
    "push-peer-is-dropped": ("get_engine_info", True),
    "push-prefiller-dies": ("stall", True),
    "push-registration-stays": ("ledger", True),
    "push-worker-keeps-a-request": ("ledger", True),
    "push-write-fails": ("stall", True),
    "session-state-runs-ahead": ("content", True),
    "too-many-prompt-logprobs": ("content", True),
    "two-prompts-preempt-each-other": ("stall", True),
}

# A scenario gets the V1 runner wherever that exists. A recording keeps its V2 runner, or its lack of a worker.
BY_RUNNER = {
    ("session-keeps-its-worker-slot", "V2"): "add_request",
    ("52071-drafts-outrun-their-token", None): "bounds",
}


def expected(name, release):
    return [ending for since, ending in HISTORY[name].items() if Version(since) <= Version(release)][-1]


def ending_of(result):
    if result.outcome == "unknown":
        return CANNOT_RUN if "can't run" in result.reason else result.reason
    if result.outcome == "clean":
        return WARNING if any(it.step for it in result.warnings) else CLEAN
    raised = [result.failure.function] if result.failure.kind == "exception" else []
    return ", ".join([it.kind for it in result.findings[:1]] + raised)


def moved_to(release, name, folder):
    """With --vllm the case's own release would be fetched too, as the baseline."""
    path = folder / f"{name}.toml"
    path.write_text(re.sub(r'vllm = ".*"', f'vllm = "{release}"', case(name).read_text()))
    return path
