"""Observers that collect facts about a run for verdicts and reports. Those that judge it are in `checks/`."""
