"""What a request can be doing, as far as a recording shows."""

import enum

ENGINE = 0
"""In place of a life's serial number, for marks that belong to no request."""


class Phase(enum.IntEnum):
    WAITING = 0
    PREFILL = 1
    DECODE = 2
    PREEMPTED = 3
    WAITING_FOR_KV = 4
    WAITING_FOR_INPUT = 5
    ENDED = 6
