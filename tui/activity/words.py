"""Put a request's text, times and delays into words, for `trace show` and the viewer."""

import json
from typing import TYPE_CHECKING

from vllm_trace.tui.text import count

if TYPE_CHECKING:
    from vllm_trace.traces.activity.requests import Request

_EXCERPT = 160


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return (
        f"{seconds:,.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.0f} ms"
        if seconds >= 0.01
        else f"{seconds * 1e3:.1f} ms"
    )


def excerpt(whole: str, wanted: str | None = None, width: int = _EXCERPT) -> str:
    """Around the wanted text, or else both its ends."""
    if len(whole) <= width:
        return whole
    if not wanted or (place := whole.lower().find(wanted.lower())) < 0:
        return f"{whole[: width // 2]} … {whole[-width // 2 :]}"
    start, end = max(place - width // 2, 0), place + len(wanted) + width // 2
    return "…" * bool(start) + whole[start:end] + "…" * (end < len(whole))


def facts_of(request: "Request", wanted: str | None = None, *, is_brief: bool = False) -> list[tuple[str, str]]:
    """Rows of a label and a value. A brief one has only excerpts of the texts."""
    rows, seconds = [], request.seconds
    for label, whole in (("asked", request.prompt_text), ("answered", request.output_text)):
        if whole is not None:
            rows.append((label, excerpt(whole, wanted) if is_brief else whole))
    if request.client_text is not None and request.client_text != request.output_text:
        rows.append(("the client got", excerpt(request.client_text, wanted) if is_brief else request.client_text))
    if seconds is None:
        return rows
    tokens = f"{count(len(request.output_token_ids), 'token')} for a prompt of {len(request.prompt_token_ids):,}"
    rows += [("arrived", request.arrived)] if request.arrived else []
    rows.append(("ended by", f"{request.ended_by or 'nothing yet'}, after {duration(seconds.total)} and {tokens}"))
    times = [
        "it came before the trace's checkpoint" if seconds.queued is None else f"queued {duration(seconds.queued)}"
    ]
    if seconds.to_first_token is not None:
        times.append(f"first token after {duration(seconds.to_first_token)}")
    if seconds.between_tokens is not None:
        times.append(
            f"then {duration(seconds.between_tokens)} a token (longest gap {duration(seconds.longest_between_tokens)})"
        )
    if seconds.preempted:
        times.append(f"preempted for {duration(seconds.preempted)}")
    rows.append(("time", ", ".join(times)))
    for number, it in enumerate(it for it in request.held_back_by if not is_brief or it.seconds >= seconds.total / 100):
        holders = f": {', '.join(it.requests)}" if it.requests else ""
        rows.append(("" if number else "held back by", f"{it.reason} for {duration(it.seconds)}{holders}"))
    if request.sampling and not is_brief:
        rows.append(
            ("sampling", "  ".join(f"{k}={json.dumps(it, ensure_ascii=False)}" for k, it in request.sampling.items()))
        )
    return rows


def value_in_words(series: str, value: float | None) -> str:
    """Of one of the series in `traces/activity/stats.py`."""
    if value is None or series == "step_seconds":
        return duration(value)
    return f"{value:.0%}" if series in ("kv_use", "cache_hit_rate") else f"{value:,.0f}"
