"""The reader of users' tabular files: triples, labels, candidates, negatives, queries, tags.

A file is opened as a `Sheet`, whatever its format. Its first rows tell where the data starts and what each column
is. Then the wanted columns are read as `Cells`, which hold each distinct text once, and those become ids.
docs/files.md gives the rules.
"""
