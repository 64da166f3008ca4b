"""Wrap the methods at an EngineCore's boundary, and emit what crosses it as events.

This package runs inside live servers. It imports only the standard library and what vLLM brings, and keeps to
Python 3.10, which older releases support.
"""
