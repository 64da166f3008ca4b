"""The features that give a generated scenario one of vLLM's own KV connectors."""
