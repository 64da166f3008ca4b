"""Run vLLM's data-parallel ranks in lockstep, with its coordinator and its load balancer, on one simulated clock.

Each rank's own `run_busy_loop` runs on a thread, and only one thread runs at a time. The sockets and the collectives
are stand-ins. docs/data-parallel.md says what a scenario can do with them.
"""
