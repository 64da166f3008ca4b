"""`trace engines verify`: a self-test of this package on one vLLM."""
