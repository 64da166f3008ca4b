"""Mamba and gated delta net layers for the replayed model runner.

vLLM's own builders make their metadata, and its own code copies their states between blocks. Only the kernels that
absorb tokens are stand-ins. A state holds no numbers, but a mark of the last token that it has absorbed.
"""
