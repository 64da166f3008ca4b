"""Fetch vLLM releases and their dependencies into a cache, and patch copies of them."""
