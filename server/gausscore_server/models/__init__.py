"""A resident model: its tables, labels and known triples, its file, and the importers that write one."""
