"""Run data-parallel ranks together, for a scenario or for their recordings. `engine/ranks/` has the stand-ins."""
