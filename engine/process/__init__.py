"""The child process in which vLLM is imported and replayed, and the pipes between it and the tool."""
