"""The requests, batches and KV transfers of a run, as they follow from the tap's events."""
