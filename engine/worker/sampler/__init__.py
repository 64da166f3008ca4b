"""Run vLLM's own sampler on the stand-in model's logits, up to the choice of a token, and note what it goes by."""
