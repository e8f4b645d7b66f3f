"""Timings of gausscore beside its peers: `make benchmarks`, or `python -m benchmarks SUITE...`."""
