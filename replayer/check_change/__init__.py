"""`trace check`: run the same scenarios on a changed vLLM and on its base, and report only how they differ.

`command.py` has the course of it. The rules that each run is held to are in `checks/`.
"""
