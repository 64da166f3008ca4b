"""The rules on what the replayed model runner does. They have nothing to judge in a run without the worker."""
