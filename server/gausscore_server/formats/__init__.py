"""Readers of the files that users have: `tabular/` for rows of labels and ids, and `tensors/` for Gaussians."""
