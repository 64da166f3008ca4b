"""Run many small scenarios: shrink a failing one, or search for one."""
