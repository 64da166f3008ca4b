"""The data: events, the Arrow format, scenarios and the bundled examples."""
