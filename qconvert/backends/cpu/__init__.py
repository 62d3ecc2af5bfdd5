"""The CPU backend: Numba kernels, which run without torch and without Python's lock.

`backend.py` calls the kernels with the records of `arguments.py`, and `native.py` compiles and caches them. The kernels
are written with `elements.py`, on the vectors of `simd.py`, `reductions.py` and `memory.py`. `backends/reference.py`
specifies what they compute.
"""
