"""`trace export --to vllm-test`: a run as a scheduler test that needs only vLLM and pytest."""
