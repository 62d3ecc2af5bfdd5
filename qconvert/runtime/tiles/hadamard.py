"""Mixing channels by a regular Hadamard matrix, in place and by FP32 sums in a fixed order, so on any machine alike.

The matrix is a Kronecker power of (J − 2I) / 2, where J is the 4 × 4 matrix of ones. It is orthogonal and symmetric, so
it is its own inverse. Its rows sum to 1, so it keeps a vector's mean, and commutes with LayerNorm as with RMSNorm.
"""

import numpy as np

from qconvert.backends.base import Array


def rotate_rows(matrix: Array, size: int) -> None:
    """Mixes each run of `size` rows of a contiguous matrix. `size` is a power of four."""
    stride = 1
    while stride < size:
        quarters = matrix.reshape(-1, 4, stride * matrix.shape[1])
        half_sum = quarters[:, 0] + quarters[:, 1]
        half_sum += quarters[:, 2]
        half_sum += quarters[:, 3]
        half_sum *= np.float32(0.5)
        np.subtract(half_sum[:, None], quarters, out=quarters)
        stride *= 4


def rotate_columns(matrix: Array, size: int) -> None:
    """Mixes each run of `size` columns."""
    turned = np.ascontiguousarray(matrix.T)
    rotate_rows(turned, size)
    matrix[:] = turned.T
