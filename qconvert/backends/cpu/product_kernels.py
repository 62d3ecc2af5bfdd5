"""The product of two FP32 matrices, as an adapter's merge needs it. `arguments.py` says how a kernel is called.

BLAS sums in an order that depends on the number of rows, and so on how a weight is cut. Here the order is fixed.
"""

from qconvert.backends.cpu import memory, simd
from qconvert.backends.cpu.arguments import Kernel, MultiplyArguments
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import VECTOR_BYTES

# So much of each row of the result is finished together, so that its part of the right matrix stays in cache.
STRIP_BYTES = 16 * VECTOR_BYTES


@inlined
def _six_rows(left: int, panel: int, out: int, rank: int, out_row_bytes: int, last_row: int) -> None:
    """Computes one vector in each of six rows of the result, which fills AVX2's registers.

    If the matrix ends sooner, the row numbered `last_row` stands in for those after it.
    """
    row1 = min(1, last_row)
    row2 = min(2, last_row)
    row3 = min(3, last_row)
    row4 = min(4, last_row)
    row5 = min(5, last_row)
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.floats(0)
    left_row_bytes = 4 * rank
    for term in range(rank):
        right = memory.load_floats(panel + term * VECTOR_BYTES)
        left_column = left + 4 * term
        sum0 = simd.multiply_add(memory.float32_at(left_column), right, sum0)
        sum1 = simd.multiply_add(memory.float32_at(left_column + row1 * left_row_bytes), right, sum1)
        sum2 = simd.multiply_add(memory.float32_at(left_column + row2 * left_row_bytes), right, sum2)
        sum3 = simd.multiply_add(memory.float32_at(left_column + row3 * left_row_bytes), right, sum3)
        sum4 = simd.multiply_add(memory.float32_at(left_column + row4 * left_row_bytes), right, sum4)
        sum5 = simd.multiply_add(memory.float32_at(left_column + row5 * left_row_bytes), right, sum5)
    memory.store(out, sum0)
    memory.store(out + row1 * out_row_bytes, sum1)
    memory.store(out + row2 * out_row_bytes, sum2)
    memory.store(out + row3 * out_row_bytes, sum3)
    memory.store(out + row4 * out_row_bytes, sum4)
    memory.store(out + row5 * out_row_bytes, sum5)


def multiply() -> Kernel:
    """Multiplies a matrix of rows by a matrix in panels."""
    read_arguments = memory.record_reader(MultiplyArguments)

    def kernel(arguments: int, tally: int) -> None:
        left, panels, out, rows, rank, out_row_bytes = read_arguments(arguments)
        for strip in range(0, out_row_bytes, STRIP_BYTES):
            for row in range(0, rows, 6):
                left_row = left + 4 * rank * row
                out_row = out + row * out_row_bytes
                for offset in range(strip, min(strip + STRIP_BYTES, out_row_bytes), VECTOR_BYTES):
                    _six_rows(left_row, panels + offset * rank, out_row + offset, rank, out_row_bytes, rows - 1 - row)

    return kernel
