"""Run vLLM's own KV connectors in a scenario, on the scheduler's side and on the worker's.

Only the device is a stand-in: its memory, its streams and the copy of bytes. No byte is moved. Each copy that lands is
told to the checks, as an answer in the trace, and they move the hashes that stand for the KV.
"""
