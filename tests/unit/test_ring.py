"""The shared memory between an engine and its packer."""

import contextlib
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_trace.engine.tap.unpack import Full
from vllm_trace.recorder.ring import Ring

SIZE = 2**17


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([1, 4096, 30_000, 2**16, SIZE]), st.booleans()), max_size=60))
def test_what_was_taken_comes_out_whole_and_in_order_and_last_words_fit(writes):
    writer = Ring.create(SIZE)
    reader, taken, read = Ring(writer.descriptor), b"", b""
    os.close(writer.descriptor)
    for length, drains in writes:
        with contextlib.suppress(Full):
            writer.write(frame := os.urandom(length))
            taken += frame
        if drains:
            read += reader.read(reader.tail, reader.head)
            reader.release(reader.head)
    writer.write(b"the end", 0)
    assert read + reader.read(reader.tail, reader.head) == taken + b"the end"
