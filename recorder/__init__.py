"""Get events out of a live process cheaply and safely, and pack them."""
