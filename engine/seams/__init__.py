"""Where events cross an EngineCore's boundary, and how they are turned into plain data.

This package runs inside live servers. It imports only the standard library and what vLLM brings, and keeps to
Python 3.10, which older releases support.
"""
