"""Build an Arrow column from Python values that arrive a few at a time.

pyarrow's own conversion needs all values at once, and looks up every string anew. A run repeats its list of request ids
several times a step.
"""

import functools
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_NULL = -1
_LONG_LIST, _REMEMBERED = 8, 4


class Builder:
    """Keeps an integer for each value."""

    def __init__(self) -> None:
        self.integers = array("q")

    def extend(self, values: list[Any]) -> None:
        self.integers.fromlist(values)

    def extend_by_lists(self, lists: Sequence[Any]) -> None:
        self.extend(functools.reduce(operator.iadd, lists, []))

    def finish(self, kind: Any, rows: Any = None, length: int = 0) -> Any:
        """With `rows`, the values go to those places of an array of that length, and the rest is null.

        Raises OverflowError if a number doesn't fit.
        """
        own = np.array(self.integers)
        is_valid = self._is_valid(own)
        if rows is not None:
            spread, filled = np.zeros(length, np.int64), np.zeros(length, bool)
            spread[rows], filled[rows] = own, is_valid
            own, is_valid = spread, filled
        validity = None if np.all(is_valid) else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        return self._array(kind, own, validity)

    def _is_valid(self, integers: Any) -> Any:
        return True

    def _array(self, kind: Any, integers: Any, validity: Any) -> Any:
        return pa.Array.from_buffers(kind, len(integers), [validity, _narrowed(integers, kind.bit_width)])


class Flags(Builder):
    def _array(self, kind: Any, integers: Any, validity: Any) -> Any:
        bits = pa.py_buffer(np.packbits(integers, bitorder="little"))
        return pa.Array.from_buffers(kind, len(integers), [validity, bits])


class _Dictionary(dict[Any, int]):
    def __missing__(self, word: Any) -> int:
        if type(word) is not str:
            raise TypeError(f"a column of strings holds a {type(word).__name__}")
        self[word] = number = len(self) - 1
        return number


class Words(Builder):
    """The integers are places in the column's dictionary."""

    def __init__(self) -> None:
        super().__init__()
        self._places = _Dictionary({None: _NULL})
        self._recent: list[tuple[Any, array[int]]] = []

    def extend(self, values: list[Any]) -> None:
        self.integers.fromlist(list(map(self._places.__getitem__, values)))

    def extend_by_lists(self, lists: Sequence[Any]) -> None:
        if max(map(len, lists), default=0) < _LONG_LIST:
            super().extend_by_lists(lists)
            return
        for words in lists:
            places = next((places for earlier, places in self._recent if earlier == words), None)
            if places is None:
                places = array("q", list(map(self._places.__getitem__, words)))
                self._recent = [(words, places), *self._recent[: _REMEMBERED - 1]]
            self.integers += places

    def _is_valid(self, integers: Any) -> Any:
        return integers != _NULL

    def _array(self, kind: Any, integers: Any, validity: Any) -> Any:
        places = super()._array(kind.index_type, np.maximum(integers, 0), validity)
        return pa.DictionaryArray.from_arrays(places, pa.array(list(self._places)[1:], kind.value_type), safe=False)


class Lists(Builder):
    """The integers are the lists' lengths."""

    def __init__(self, items: Builder) -> None:
        super().__init__()
        self.items = items

    def extend(self, values: list[Any]) -> None:
        present = [it for it in values if it is not None]
        if not set(map(type, present)) <= {list, tuple}:
            raise TypeError("a column of lists holds something else")
        if len(present) == len(values):
            self.integers.fromlist(list(map(len, values)))
        else:
            self.integers.fromlist([_NULL if it is None else len(it) for it in values])
        self.items.extend_by_lists(present)

    def subtract_from_the_last(self, amounts: list[int]) -> None:
        """Each amount is taken from all numbers of one of the last lists."""
        each = np.repeat(amounts, self.integers[-len(amounts) :])
        np.asarray(self.items.integers)[len(self.items.integers) - len(each) :] -= each

    def _is_valid(self, integers: Any) -> Any:
        return integers != _NULL

    def _array(self, kind: Any, integers: Any, validity: Any) -> Any:
        offsets = _narrowed(np.concatenate([[0], np.maximum(integers, 0).cumsum()]), 32)
        return pa.Array.from_buffers(
            kind, len(integers), [validity, offsets], children=[self.items.finish(kind.value_type)]
        )


def builder_for(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return Lists(builder_for(kind.value_type))
    return Words() if pa.types.is_dictionary(kind) else Flags() if kind == pa.bool_() else Builder()


def _narrowed(integers: Any, bits: int) -> Any:
    narrow = integers.astype(f"int{bits}")
    if not np.array_equal(narrow, integers):
        raise OverflowError(f"a number does not fit {bits} bits")
    return pa.py_buffer(narrow)
