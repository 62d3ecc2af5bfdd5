"""The CUDA backend: Triton kernels. Only `driver` can be imported without torch."""
