"""Configure and build an EngineCore: from a scenario, as it was recorded, or for another release."""
