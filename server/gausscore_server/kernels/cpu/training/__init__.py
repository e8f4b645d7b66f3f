"""The CPU's training kernels. They compile, or load from the cache, when the first trainer is made."""
