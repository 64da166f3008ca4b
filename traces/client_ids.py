"""The ids by which a client knows a request.

The API server puts its endpoint's prefix before the client's X-Request-Id, or before a random id, and answers under
that. The engine gets it as `external_req_id`, with a suffix for each prompt, tool round or beam.
"""

import re

_RANDOM = "[0-9a-f]{16,32}"
_ALWAYS_NUMBERED = "cmpl|embd|pool|classify|score|rerank|decision|generative-scoring"
_PREFIX = re.compile(rf"^({_ALWAYS_NUMBERED}|chatcmpl|generate-tokens|transcribe|translate)-")
_BEAM = re.compile(rf"-{_RANDOM}-beam-\d+$")
_ANY_NUMBER = re.compile(r"[-_]\d+$")
_NUMBERED = (
    re.compile(rf"((?:{_ALWAYS_NUMBERED})-.*?)(?:-prompt-\d+-chunk)?-\d+", re.DOTALL),
    re.compile(rf"((?:resp_|chatcmpl-|transcribe-|translate-){_RANDOM})[-_]\d+"),
)


def response_id(external_req_id: str, known_name: str | None = None) -> str:
    """The `id` of the server's response.

    A last number that may be part of an id that the client chose is left on, unless `known_name` shows that it isn't.
    """
    name = _BEAM.sub("", external_req_id)
    unnumbered = _ANY_NUMBER.sub("", name)
    if known_name in (unnumbered, _PREFIX.sub("", unnumbered)):
        return unnumbered
    for pattern in _NUMBERED:
        if match := pattern.fullmatch(name):
            return match[1]
    return name


def names_of(external_req_id: str) -> tuple[str, ...]:
    """Every id that a client may have seen or sent for the request, the surest first."""
    seen = response_id(external_req_id)
    unnumbered = _ANY_NUMBER.sub("", seen) if seen == _BEAM.sub("", external_req_id) else seen
    return seen, _PREFIX.sub("", seen), external_req_id, unnumbered, _PREFIX.sub("", unnumbered)


def external_id_of(request_id: str) -> str:
    """Strip what the engine adds to an id: the number of the choice if n > 1, and eight random characters."""
    match = re.fullmatch(r"(?:\d+_)?(.+)-[0-9a-f]{8}", request_id, re.DOTALL)
    return match[1] if match else request_id
