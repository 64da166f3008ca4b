"""Binary search for a change in a history that need not be monotonic, and whose members may be impossible to judge."""

from collections.abc import Callable, Hashable, Iterable


def find_change(count: int, can_judge: Callable[[int], bool], failure: Callable[[int], Hashable]) -> range:
    """Narrows the members 0 to `count - 1` down, until none between the ends of the result can be judged.

    `can_judge` runs a member; `failure` then says how it failed, or None. If the outermost members that can be judged
    agree, the result spans them. If there are not two of them, it is empty.
    """

    def first_of(indices: Iterable[int]) -> int | None:
        return next(filter(can_judge, indices), None)

    low = first_of(range(count))
    high = None if low is None else first_of(range(count - 1, low, -1))
    if low is None or high is None:
        return range(0)
    while failure(low) != failure(high) and (middle := first_of(_middle_first(low, high))) is not None:
        here, below, above = map(failure, (middle, low, high))
        # A third kind of result: go on where clean meets failed, and else in the older half.
        if here == below or (here is not None and above is None):
            low = middle
        else:
            high = middle
    return range(low, high + 1)


def _middle_first(low: int, high: int) -> list[int]:
    return sorted(range(low + 1, high), key=lambda index: abs(2 * index - low - high))
