"""`trace triage`: from the log of a crash to a scenario that fails in the same place."""
