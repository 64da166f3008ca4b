"""Scenarios, the reproducers that a person can write in TOML. docs/scenarios.md is the reference."""
