"""Make up engines like a log's: with its features, but so small that a few requests reach their limits."""

import random
import re
from collections.abc import Collection
from typing import Any

from vllm_trace.engine.provision.changes import Change
from vllm_trace.engine.replayed_code import is_connector
from vllm_trace.replayer.features import FEATURES
from vllm_trace.replayer.fuzz.generation import ON_REQUEST, SHARES, CaseGenerator, random_generator
from vllm_trace.replayer.fuzz.sources import CoverageGuided
from vllm_trace.replayer.triage.log import Log
from vllm_trace.traces.scenario import connectors

_STAND_IN = "connector"
_REAL = {getattr(it, "connector", ""): it.name for it in reversed(FEATURES) if it.is_a_connector}
_ALL_REAL = {it.name for it in FEATURES if it.is_a_connector}
_NAMED_BY = {
    "async": r"async_sched|batch_queue|placeholder",
    "drafts": r"spec_|draft|eagle",
    "streaming": r"streaming|session|resumable",
    "aborts": r"abort|finish_requests|finished requests",
    "tight-pool": r"preempt|resumed",
    "tight-length": r"max_model_len",
    "structured": r"grammar|structured",
    "images": r"encoder|mm_|images",
    "mamba": r"mamba|blocks to zero|partial_(tail|hit)",
    "tuning": r"partial_(tail|hit)|watermark",
    "sliding-window": r"window",
    "lora": r"(?i)lora",
    "pipeline": r"pp_|\bpp\.",
    "logprobs": r"logprob",
    _STAND_IN: r"connector|kv_xfer|remote_kv|invalid_block|external",
}
"""Words of a traceback, of its failing statement or of a dumped batch that point to a feature."""
_HINTED_SHARE, _MOST_DRAFTS = 0.75, 6
_AT_RANDOM = 4
"""Features that an engine is likely to get besides. A crash in the wild often needs two rare ones."""
_V1, _V2 = "vllm/v1/worker/gpu_", "vllm/v1/worker/gpu/"


class LikeTheLog(CoverageGuided):
    def __init__(
        self,
        rng: random.Random,
        log: Log,
        change: Change,
        words: str,
        *,
        has_two_runners: bool,
        lacking: Collection[str],
    ) -> None:
        """`words` are the traceback's, with the code that leads to its statement."""
        (file,), words = change.files, f"{words} {' '.join(log.batch)}"
        self._given, ruled_out = _features(log)
        self._hints = {name for name, pattern in _NAMED_BY.items() if re.search(pattern, words)} - ruled_out
        self._settings = _settings(log)
        self._runner = "V2" if _V2 in words and has_two_runners else None
        self._is_one_runner = _V1 in words or _V2 in words
        by_file = [it.name for it in FEATURES if it.is_a_connector and any(part in words for part in it.files)]
        self._connectors = by_file or _connectors(log) or list(_REAL.values()) * is_connector(file)
        self._allowed = set(SHARES) - ruled_out - {ON_REQUEST} | set(self._connectors)
        is_in_the_worker = file.startswith(
            ("vllm/v1/worker/", "vllm/v1/sample/", "vllm/v1/spec_decode/", "vllm/v1/attention/")
        )
        super().__init__(rng, self._allowed, is_in_the_worker, change, has_two_runners=has_two_runners, lacking=lacking)

    def allow_reused_ids(self) -> None:
        self._allowed.add(ON_REQUEST)
        self._hints.add(ON_REQUEST)

    def new_generator(self, runner: str | None, like: Collection[str]) -> CaseGenerator:
        rng = self._rng
        hints = self._hints if rng.random() < _HINTED_SHARE else set()
        like = {*like, *rng.choices(list(SHARES), k=_AT_RANDOM), *hints} - _ALL_REAL
        wanted = rng.choice(self._connectors) if self._connectors else None
        if wanted is None and _STAND_IN in hints:  # else a real one would often take its place
            wanted = rng.choice([_STAND_IN, None])
        has_no_room = wanted or "pipeline" in hints | self._given  # a real connector would take the place of either
        allowed = self._allowed - (_ALL_REAL - {wanted} if has_no_room else set())
        runner = self._runner if self._is_one_runner else runner
        return random_generator(rng, allowed, runner, like, self._lacking, wanted, self._given, self._settings)


def _features(log: Log) -> tuple[set[str], set[str]]:
    """Those that the server had, and those that it did not have."""
    own = log.settings
    known = {
        "async": own.get("async_scheduling"),
        "drafts": own.get("num_speculative_tokens", True if "drafts" in log.batch else None),
        "pipeline": own.get("pipeline_parallel_size") and own["pipeline_parallel_size"] > 1,
        "priorities": own.get("scheduling_policy") and own["scheduling_policy"] == "priority",
        "lora": own.get("enable_lora"),
        "embeddings": own.get("enable_prompt_embeds"),
        "mamba": own.get("mamba_cache_mode") in ("align", "all") or None,
    }
    is_off_by_default = set(known) - {"async", "mamba"} if log.has_all_arguments else set()
    ruled_out = {name for name, it in known.items() if not it and (it is not None or name in is_off_by_default)}
    if log.has_all_arguments and not _connectors(log):
        ruled_out |= {_STAND_IN, *_ALL_REAL}
    return {name for name, it in known.items() if it}, ruled_out


def _connectors(log: Log) -> list[str]:
    """Its own if a scenario can run that, and the stand-in, which may do whatever a connector is allowed to."""
    name = log.settings.get("kv_connector") or (log.settings.get("kv_offloading_size") and connectors.OFFLOADING)
    if name in _REAL:
        return [_REAL[name], _REAL[name], _STAND_IN]
    return [_STAND_IN] if name or "a KV connector" in log.batch else []


def _settings(log: Log) -> dict[str, Any]:
    own = log.settings
    settings: dict[str, Any] = {
        name: own[name] for name in ("enable_prefix_caching", "enable_chunked_prefill") if name in own
    }
    if own.get("pipeline_parallel_size", 1) > 1:
        settings["pipeline_parallel_size"] = min(own["pipeline_parallel_size"], 4)
    if own.get("num_speculative_tokens") and (method := own.get("method")):
        # To the scheduler, a model's own heads for drafting are EAGLE.
        method = (
            method if method in ("ngram", "ngram_gpu", "draft_model") else "ngram" if method == "suffix" else "eagle"
        )
        drafter = {"method": method, "num_speculative_tokens": min(own["num_speculative_tokens"], _MOST_DRAFTS)}
        settings["speculative_config"] = drafter | ({"prompt_lookup_max": 2} if "ngram" in method else {})
    return settings
