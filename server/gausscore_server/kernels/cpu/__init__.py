"""The CPU back end: Numba, with explicit vector instructions, on all the cores the process may use."""
