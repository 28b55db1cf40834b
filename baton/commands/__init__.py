"""The subcommands' flags. Each imports what it runs only when it is run, so `--help` is quick."""
