"""Ways to answer a query while reading less of a table."""
