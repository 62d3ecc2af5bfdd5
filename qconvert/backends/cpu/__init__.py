"""Numba kernels, which run without torch and without the GIL."""
