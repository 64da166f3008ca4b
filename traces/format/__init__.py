"""The files of a trace: how they are laid out, written and read. docs/format.md is the specification."""
