"""Check the frontend's Prometheus metrics, at the end of a run, against what the core has sent and the clients did."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from vllm_trace.engine.frontend.records import SchedulerCounts
from vllm_trace.replayer.failure import Rule
from vllm_trace.replayer.features.frontend.streams import Stream

SERVED = Rule("metrics", "Each of the frontend's Prometheus metrics adds up to what happened")

_COUNTERS = {
    "prefix_cache_queries": "prefix_cache_stats.queries",
    "prefix_cache_hits": "prefix_cache_stats.hits",
    "external_prefix_cache_queries": "connector_prefix_cache_stats.queries",
    "external_prefix_cache_hits": "connector_prefix_cache_stats.hits",
    "spec_decode_num_draft_tokens": "spec_decoding_stats.num_draft_tokens",
    "spec_decode_num_accepted_tokens": "spec_decoding_stats.num_accepted_tokens",
    "num_preemptions": "num_preempted_reqs",
    "prompt_tokens_cached_by_source{device}": "prefix_cache_stats.hits",
}
"""Each metric, by its name without `vllm:`, with the count in the SchedulerStats that it adds up."""
_GAUGES = {
    "num_requests_running": ("num_running_reqs",),
    "num_requests_waiting": ("num_waiting_reqs", "num_skipped_waiting_reqs"),
    "num_requests_waiting_by_reason{capacity}": ("num_waiting_reqs",),
    "num_requests_waiting_by_reason{deferred}": ("num_skipped_waiting_reqs",),
    "kv_cache_usage_perc": ("kv_cache_usage",),
}
_QUEUE, _PREFILL, _DECODE, _INFERENCE = (
    f"request_{it}_time_seconds" for it in ("queue", "prefill", "decode", "inference")
)
_WHOLE, _PER_TOKEN = "e2e_request_latency_seconds", "request_time_per_output_token_seconds"
_FIRST_TOKEN, _BETWEEN_TOKENS = "time_to_first_token_seconds", "inter_token_latency_seconds"
_TIMES = (_QUEUE, _PREFILL, _DECODE, _INFERENCE, _WHOLE, _PER_TOKEN, _FIRST_TOKEN, _BETWEEN_TOKENS)


class Prometheus:
    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams, self._of_the_scheduler = streams, Counter[str]()
        self._gauges: Mapping[str, float] = {}

    def on_statistics(self, statistics: SchedulerCounts) -> None:
        self._of_the_scheduler.update(statistics.counts)
        self._gauges = statistics.gauges

    def wrong_gauges(self, served: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        """Each by its name, with a message. Ask when the frontend is at rest."""
        true = {name: sum(self._gauges.get(it, 0) for it in parts) for name, parts in _GAUGES.items()}
        return _differences(served, true if self._gauges else {})

    def wrong_sums(self, served: Mapping[str, float], seconds: float) -> Iterator[tuple[str, str]]:
        """Likewise, at the end of a run that took so long. Metrics that this release lacks are left out."""
        counts = self._of_the_scheduler
        yield from _differences(served, {name: counts[it] for name, it in _COUNTERS.items() if it in counts})
        yield from _differences(served, self._of_the_requests())
        for name in (it for it in _TIMES if f"{it}_sum" in served):
            total, count = served[f"{name}_sum"], served[f"{name}_count"]
            if not (0 <= total <= count * seconds and (total or name in (_DECODE, _PER_TOKEN) or not count)):
                yield name, f"vllm:{name} has a sum that {count:g} times within this run can't have"
        sums = {it: served.get(f"{it}_sum", 0) for it in _TIMES}
        if not math.isclose(sums[_PREFILL] + sums[_DECODE], sums[_INFERENCE], abs_tol=1e-6):
            yield _INFERENCE, f"vllm:{_INFERENCE} is not the sum of the times of prefill and decode"
        if served.get(f"{_PER_TOKEN}_sum", 0) > sums[_DECODE] + 1e-6 or sums[_DECODE] > sums[_BETWEEN_TOKENS] + 1e-6:
            yield _DECODE, f"vllm:{_DECODE} is less than the time for one token, or more than that between all"

    def _of_the_requests(self) -> Mapping[str, float]:
        true = Counter[str]({f"request_success{{{it}}}": 0 for it in ("stop", "length")})

        def observe(histogram: str, value: float | None = None) -> None:
            true.update({f"{histogram}_count": 1} | ({} if value is None else {f"{histogram}_sum": value}))

        has_hits = False
        for stream in self._streams:
            prompt, answers = len(stream.send.prompt), [it.answer for it in stream.choices]
            for answer in (it for it in answers if it.outputs):
                cached, external = answer.outputs[0].cached
                true.update({"prompt_tokens": prompt, "prompt_tokens_cached": cached})
                if external is not None:
                    sources = {"local_compute": prompt - cached, "local_cache_hit": cached - external}
                    sources["external_kv_transfer"] = external
                    true.update({f"prompt_tokens_by_source{{{name}}}": it for name, it in sources.items()})
                true["generation_tokens"] += len(answer.tokens)
                true["iteration_tokens_total_sum"] += prompt - cached + len(answer.tokens)
                has_hits |= bool(cached)
                true[f"{_BETWEEN_TOKENS}_count"] += len(answer.outputs) - 1
                observe(_FIRST_TOKEN)
                if answer.finish_reason in (None, "abort"):
                    continue
                true[f"request_success{{{answer.finish_reason}}}"] += 1
                observe("request_prompt_tokens", prompt)
                observe("request_generation_tokens", len(answer.tokens))
                observe(
                    "request_params_max_tokens", (stream.send.sampling or {}).get("max_tokens", stream.send.max_tokens)
                )
                observe("request_prefill_kv_computed_tokens", prompt - cached)
                observe("request_num_preemptions", sum(it.preemptions for it in answer.outputs))
                for name in (_QUEUE, _PREFILL, _DECODE, _INFERENCE, _WHOLE, _PER_TOKEN):
                    observe(name)
            if all(it.finish_reason not in (None, "abort") for it in answers):
                observe("request_params_n", len(answers))
                observe("request_max_num_generation_tokens", max(len(it.tokens) for it in answers))
        if has_hits:  # releases differ on whether a cached token counts
            del true["iteration_tokens_total_sum"]
        return true


def _differences(served: Mapping[str, float], true: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    for name, value in true.items():
        if name in served and not math.isclose(served[name], value, abs_tol=1e-9):
            yield name, f"vllm:{name} is {served[name]:g}, and should be {value:g}"
