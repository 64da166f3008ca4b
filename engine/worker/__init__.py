"""Run vLLM's own GPU model runner on CPU tensors. The model, the sampler's choice and the drafter are stand-ins."""
