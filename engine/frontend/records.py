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
    cached: tuple[int, int | None] = (0, None)
    """With a request's first: how many of its prompt's tokens were cached, and how many of those outside the engine.

    Releases that have no PrefillStats split them otherwise, and give None.
    """
    preemptions: int = 0
    has_prompt_logprobs: bool = False


class SchedulerCounts(NamedTuple):
    """The frontend has taken a SchedulerStats from that queue."""

    gauges: dict[str, float]
    counts: dict[str, int]


Logprobs = dict[int, tuple[float, int | None, str | None]]
"""Those of one position: by token, its logprob, its rank and its text."""


def candidate(token: Any, column: Any, vocab_size: int) -> tuple[Any, Any, Any]:
    """The id, the logprob and the rank in a column of a token's logprobs. Column 0 is its own. It takes arrays too."""
    return (token + column) % vocab_size, -(token % 64 + 1) / 8 - column, column + (column == 0) * (token % 5 + 7)


class Piece(NamedTuple):
    """A CompletionOutput."""

    choice: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    spans: list[tuple[int, int]] | None
    """Of its tokens, one for each version of the weights."""


class Read(NamedTuple):
    """A client has read a RequestOutput."""

    client: int
    request_id: str
    pieces: list[Piece]
    is_last: bool
    num_prompt_tokens: int
    num_cached_tokens: int
    prompt_logprobs: list[Logprobs | None]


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


News = Sent | Aborted | Called | TurnedAway | Taken | SchedulerCounts | Read | Closed | Threw | Logged
