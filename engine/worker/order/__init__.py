"""Keep a happens-before order over CUDA streams, events and the host, and find accesses to a buffer that lack one.

In a replay each operation has ended when its call returns, so no race does harm. But it is known what a GPU would have
left running. `clocks.py` has that order, `buffers.py` compares accesses by it, and `operations.py` and `host_arrays.py`
turn each call of torch and NumPy into accesses and waits. `lifetimes.py` does the same for the freeing of a buffer.
`log.py` keeps the races, and plays them the other way.
"""
