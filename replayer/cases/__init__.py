"""Play machine-made scenarios, called cases, many a second. `fuzz/` and `shrink/` both build on this."""
