"""Directed scenarios, with which `trace check` begins when a change touches the code that they are for."""
