"""Top-k at the recall that a caller asks for: how much to read, and the checks that find that out."""
