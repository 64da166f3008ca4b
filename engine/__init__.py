"""All knowledge of vLLM: fetch and patch it, find its seams, stand in for the device, read its state."""
