"""The tuned float32 kernels, behind the one interface in `interface`: Numba for CPUs, Triton for CUDA."""
