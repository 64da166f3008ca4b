"""Run vLLM's own KV connectors in a scenario, on the scheduler's side and on the worker's.

The device is a stand-in: its memory, its streams and the copy of bytes. So is what lies `outside/` the engine. No byte
is moved. Each copy that lands is told to the checks, and they move the hashes that stand for the KV.
"""
