"""Say why a scenario asks something of vLLM's frontend that can't be run, or needs the frontend and lacks it."""

from collections.abc import Iterator

from vllm_trace.traces.scenario import schema as s
from vllm_trace.traces.scenario.connectors import has_two_engines

_NOT_RUN = ("pooling", "embeddings", "reasoning_ended")
_MOST_CHOICES = 64


def problems(scenario: s.Scenario) -> Iterator[str]:
    """Take only the first."""
    actions, sends = scenario.actions(), scenario.sends()
    if not scenario.frontend:
        words = ["`hold`" for it in actions if isinstance(it, s.Hold) and scenario.ranks == 1]
        words += ["`by_the_server`" for it in actions if isinstance(it, s.Cancel) and it.by_the_server]
        yield from (f"{it} needs vLLM's frontend. Add `frontend = true` above the script" for it in words)
        return
    if has_two_engines(scenario):
        yield "a prefiller and a decoder are run without their frontends. Drop `frontend`"
    for send in sends:
        for key in (it for it in _NOT_RUN if getattr(send, it)):
            yield f"the frontend is not run with `{key}`, which {send.id!r} has. Drop one of the two"
        if type(choices := (send.sampling or {}).get("n", 1)) is not int or not 1 <= choices <= _MOST_CHOICES:
            yield f"`n` of {send.id!r} must be a whole number from 1 to {_MOST_CHOICES}"
        if choices > 1 and any(isinstance(it, s.KvDone) for it in actions):
            yield f"`kv_done` can't tell the choices of {send.id!r} apart. Use `drain`, which ends every transfer"
