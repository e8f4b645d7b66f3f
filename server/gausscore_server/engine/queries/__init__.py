"""The work of each call that reads a model or a caller's tensors."""
