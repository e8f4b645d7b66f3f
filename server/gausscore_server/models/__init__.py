"""A resident model: its tables, labels, known triples and tags, the changes to them, and its file."""
