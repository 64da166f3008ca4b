"""What happens at the two ends of the frontend, in plain records. Importing this doesn't import vLLM.

A client has a number, since clients may use one request id in turn. Each of its `n` choices is a request of its own in
the core, under an id that the frontend makes up.
"""

from typing import Any, NamedTuple

from vllm_trace.traces.events import Submit


class Sent(NamedTuple):
    """The frontend has put a request into its queue to the core."""

    client: int
    choice: int
    submit: Submit


class Aborted(NamedTuple):
    """The frontend has put an abort into that queue."""

    request_ids: list[str]


class Called(NamedTuple):
    """The frontend has put a utility call into that queue."""

    method: str
    args: list[Any]


class TurnedAway(NamedTuple):
    """The core's input thread has raised over a request, and has answered it with an error."""

    request_id: str
    message: str
    can_be_sent_again: bool
    """The core has told the frontend what its mirror of the image cache is wrong about."""


class Taken(NamedTuple):
    """The frontend has taken one request's output from the core's queue."""

    request_id: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None


class Piece(NamedTuple):
    """A CompletionOutput."""

    choice: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    num_logprobs: int | None


class Read(NamedTuple):
    """A client has read a RequestOutput."""

    client: int
    request_id: str
    pieces: list[Piece]
    is_last: bool
    num_prompt_tokens: int
    num_cached_tokens: int


class Closed(NamedTuple):
    """A client's stream has ended, by itself or with an error."""

    client: int
    with_an_error: bool


class Threw(NamedTuple):
    """The frontend's own code has raised."""

    type: str
    function: str
    message: str


class Logged(NamedTuple):
    """The statistics loggers have been given one output's IterationStats."""

    counts: list[tuple[str, int]]
    """Each whole number in it, by its field's name."""
    num_generation_tokens: int
    finished: list[tuple[str, int]]
    """The finish reason and the number of prompt tokens of each finished request."""


News = Sent | Aborted | Called | TurnedAway | Taken | Read | Closed | Threw | Logged
