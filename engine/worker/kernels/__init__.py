"""Run the Triton kernels of vLLM's model runners with no GPU: as array code where we know them, else interpreted."""
