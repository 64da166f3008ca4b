"""Cases for vLLM's own frontend, and the rules on what its clients get. `drivers/clients.py` plays the clients."""
