"""The cluster index, with which a search reads a small part of a large table. docs/recall.md explains it."""
