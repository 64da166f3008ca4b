"""The data that every other part shares: events, the trace format, redaction, scenarios and the bundled examples."""
