"""The `trace` command and the pytest plugin. They parse, call the replayer or the recorder, and print."""
