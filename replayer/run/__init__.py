"""Run engines under a driver and the checks. All of this executes in an engine's process, beside vLLM."""
