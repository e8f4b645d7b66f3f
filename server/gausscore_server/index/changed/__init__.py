"""A changed table: the rows of an earlier version, shared and not copied, under a small table of changes."""
