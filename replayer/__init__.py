"""Drive replays, check every step, and give verdicts. It sees plain typed records, and never vLLM's objects."""
