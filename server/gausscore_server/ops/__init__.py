"""The mathematics, as functions of arrays: similarities, scans, losses and metrics."""
