"""The reader of users' tabular files. docs/files.md gives its rules.

1. `source` unpacks a file, and `delimited` (with `dialects`) or `binary` opens it as a `Sheet`.
2. The module for that kind of file looks at the first rows, to tell where the data starts and what each column is.
   The kinds are `triples` (with `headers` and `ntriples`), `label_maps`, `lists`, `pairs`, `queries` and `tags`.
3. The wanted columns are read as `Cells`, which hold each `distinct` text once.
4. `reader` turns those into a model's ids through a `lookup`, or `graph` numbers them for a new model.
"""
