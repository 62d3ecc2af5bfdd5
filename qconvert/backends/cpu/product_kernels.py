"""The product of two FP32 matrices, as an adapter's merge needs it. See `kernels.py`.

BLAS sums in an order that depends on the number of rows, and so on how a weight is cut. Here the order is fixed.
"""

from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.kernels import VECTOR, Kernel

STRIP = 16 * VECTOR  # bytes of a row that are finished together, so that their part of the right matrix stays in cache


@v.inlined
def _six_rows(left: int, right: int, out: int, rank: int, stride: int, last: int) -> None:
    """Of one vector's width, which fills AVX2's registers. The row numbered `last` stands in for those after it."""
    r1, r2, r3, r4, r5 = min(1, last), min(2, last), min(3, last), min(4, last), min(5, last)
    s0 = s1 = s2 = s3 = s4 = s5 = v.floats(0)
    step = 4 * rank
    for term in range(rank):
        y, x = v.load_floats(right + term * VECTOR), left + 4 * term
        s0 = v.multiply_add(v.item(x), y, s0)
        s1 = v.multiply_add(v.item(x + r1 * step), y, s1)
        s2 = v.multiply_add(v.item(x + r2 * step), y, s2)
        s3 = v.multiply_add(v.item(x + r3 * step), y, s3)
        s4 = v.multiply_add(v.item(x + r4 * step), y, s4)
        s5 = v.multiply_add(v.item(x + r5 * step), y, s5)
    v.store(out, s0)
    v.store(out + r1 * stride, s1)
    v.store(out + r2 * stride, s2)
    v.store(out + r3 * stride, s3)
    v.store(out + r4 * stride, s4)
    v.store(out + r5 * stride, s5)


def multiply() -> Kernel:
    def kernel(a: int, tally: int) -> None:
        left, panels, out = v.word(a), v.word(a + 8), v.word(a + 16)
        rows, rank, stride = v.word(a + 24), v.word(a + 32), v.word(a + 40)
        for strip in range(0, stride, STRIP):
            for row in range(0, rows, 6):
                own, target = left + 4 * rank * row, out + row * stride
                for at in range(strip, min(strip + STRIP, stride), VECTOR):
                    _six_rows(own, panels + at * rank, target + at, rank, stride, rows - 1 - row)

    return kernel
