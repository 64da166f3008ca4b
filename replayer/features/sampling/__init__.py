"""Sampling parameters and logprobs: what a search generates of them, and their checks."""
