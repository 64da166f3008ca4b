"""The subcommands of `trace`, one module each. They import the replayer only when they run, to keep --help quick."""
