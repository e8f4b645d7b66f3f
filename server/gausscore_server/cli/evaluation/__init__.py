"""The parts of `gausscore evaluate` and `compare`: their options, their candidates, tables of items, and reports."""
