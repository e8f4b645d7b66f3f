"""Readers of the files that users have: triples, labels, candidates, tables and PyKEEN runs."""
