"""Remove users' text from a trace so that it still replays. docs/redact.md says what is left."""
