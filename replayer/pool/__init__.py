"""Start engine processes and hand them work, on this machine or on a Ray cluster."""
