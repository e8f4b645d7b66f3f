"""The `gausscore` command.

`app` is its entry point, and `commands/` has one module for each command. The larger commands keep their parts in
`training/`, `evaluation/` and `prediction/`. The other modules here are shared: `connection` finds a model, `reading`
reads input files, `destination` writes output files, and `output` prints.
"""
