"""Read the statistics that the scheduler sends to the frontend, from which Prometheus metrics and usage are made."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm_trace.engine.standins.link import ours

_GAUGES = ("num_running_reqs", "num_waiting_reqs", "num_skipped_waiting_reqs", "kv_cache_usage")
_CACHE_COUNTS = ("queries", "hits", "preempted_queries", "preempted_hits")
_COUNTS = {
    "prefix_cache_stats": _CACHE_COUNTS,
    "connector_prefix_cache_stats": _CACHE_COUNTS,
    "spec_decoding_stats": ("num_draft_tokens", "num_accepted_tokens", "num_verified_tokens"),
}
_OF_A_PREFILL = ("num_prompt_tokens", "num_cached_tokens", "num_external_cached_tokens", "num_cache_creation_tokens")
_NO_EVENTS = Counter[str]()


class RequestStatistics(NamedTuple):
    request_id: str
    events: Counter[str]
    """By the names of EngineCoreEventType."""
    prefill: dict[str, int]


class Sample(NamedTuple):
    """A gauge's value, a counter's increase, or one observation of a histogram."""

    name: str
    labels: tuple[str, ...]
    value: float


class Statistics(NamedTuple):
    """Those of one model output. A field that this release lacks is left out."""

    gauges: dict[str, float]
    counts: dict[str, int]
    """Since the output before, as in `prefix_cache_stats.hits`."""
    loads_by_stage: dict[str, int] | None
    requests: list[RequestStatistics]
    of_the_connector: list[Sample]
    hits_by_source: dict[str, int]
    """The connector's."""


def watch_statistics(scheduler: Any, callback: Callable[[Statistics | None], None]) -> None:
    """Call back after each `update_from_output`, with None if it has sent no SchedulerStats."""
    update = scheduler.update_from_output

    @ours
    def tell(messages: Any) -> None:
        callback(statistics_in(list(messages.values())))

    def update_and_tell(*args: Any, **kwargs: Any) -> Any:
        messages = update(*args, **kwargs)
        tell(messages)
        return messages

    scheduler.update_from_output = update_and_tell


def statistics_in(messages: list[Any]) -> Statistics | None:
    stats = next((it.scheduler_stats for it in messages if it.scheduler_stats is not None), None)
    if stats is None:
        return None
    counts = _fields(stats, ("num_preempted_reqs",))
    for part, names in _COUNTS.items():
        counts |= {f"{part}.{name}": it for name, it in _fields(getattr(stats, part, None), names).items()}
    requests = [
        RequestStatistics(
            it.request_id,
            Counter(event.type.name for event in it.events) if it.events else _NO_EVENTS,
            _fields(getattr(it, "prefill_stats", it), _OF_A_PREFILL),
        )
        for message in messages
        for it in message.outputs
    ]
    sources = getattr(getattr(stats, "connector_prefix_cache_stats", None), "hits_by_source", {})
    return Statistics(
        _fields(stats, _GAUGES),
        counts,
        getattr(stats, "num_kv_fetch_reqs_by_stage", None),
        requests,
        list(_samples(getattr(stats, "kv_connector_stats", None), "", ())),
        {source.name: count for source, count in sources.items()},
    )


def _samples(value: Any, name: str, labels: tuple[str, ...]) -> Iterator[Sample]:
    """A number's name is the nearest key above it that is a string. Labels are tuples."""
    value = getattr(value, "data", value)  # an older MultiConnector holds its children's KVConnectorStats
    if isinstance(value, dict):
        for key, it in value.items():
            yield from _samples(it, key, ()) if isinstance(key, str) else _samples(it, name, key)
    elif isinstance(value, list):
        for it in value:
            yield from _samples(it, name, labels)
    elif isinstance(value, int | float):
        yield Sample(name, labels, value)


def _fields(record: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if record is None:
        return {}
    return {name: getattr(record, name) for name in names if hasattr(record, name)}
