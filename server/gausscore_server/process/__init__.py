"""Matters of the whole process: signals, the log, torchrun, and settings of the allocator, the collector and Arrow."""
