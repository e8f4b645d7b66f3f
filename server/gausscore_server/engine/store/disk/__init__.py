"""Blocking operations on the models folder: listing its files, locking one, and replacing one safely."""
