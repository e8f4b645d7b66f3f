"""The CUDA back end: Triton kernels over torch tensors, or Triton's interpreter under TRITON_INTERPRET=1."""
