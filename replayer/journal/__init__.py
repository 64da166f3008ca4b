"""The journal: an index of a run, from which the viewer reads any step. It lives in the cache, never in the trace.

It is two SQLite files, so that it can be read while it is written, and memory stays flat:

    lanes.db     from the recording alone, by `lanes.py`: each request's phases and marks
    states.db    from a replay, by `states.py`: each request's fields after each step

Both have the tables of `store.py`. Where the replay has got to, its account of the blocks is the exact one.
"""
