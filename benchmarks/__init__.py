"""Timings of gausscore beside its peers: `make benchmarks`, or `python -m benchmarks SUITE...`."""

# Without these, PyKEEN spends most of its time on page faults.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "2000000000"}
