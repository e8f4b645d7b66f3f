"""The `gausscore` command: one module a subcommand."""
