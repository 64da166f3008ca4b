"""The rules on what a client gets from vLLM's frontend. `drivers/clients.py` tells them what happens there."""
