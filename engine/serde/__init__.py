"""Turn vLLM's objects into plain data for a trace, and rebuild them from it without running what it names."""
