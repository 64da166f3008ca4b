"""Run vLLM's own frontend, AsyncLLM, in front of a scenario's engine core.

Its input processor, output processor, detokenizer and statistics loggers all run. The HTTP server above it, the
sockets below it and the event loop are stand-ins.
"""
