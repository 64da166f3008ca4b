"""Decide: drive a replay, check states, give verdicts and bisect, all on plain typed records.

`child.py` and what it imports run in the engine's process; `session.py` and what it imports run in the tool's.
"""
