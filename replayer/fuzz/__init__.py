"""`trace fuzz`: generate scenarios, run them, and group and shrink those that fail."""
