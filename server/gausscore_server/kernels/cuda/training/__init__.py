"""Training on a GPU: the kernels behind `trainable.Parameters`, and the order of their launches."""
