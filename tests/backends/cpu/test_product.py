import numpy as np

from qconvert.backends.cpu.backend import CpuBackend, in_panels


def test_a_product_is_right_and_the_same_however_its_rows_are_cut():
    random, cpu = np.random.default_rng(0), CpuBackend()
    for _ in range(60):
        rows, rank, columns, height = (int(random.integers(1, most)) for most in (40, 70, 600, 14))
        left, right = (random.standard_normal(shape, np.float32) for shape in ((rows, rank), (rank, columns)))
        panels = in_panels(right)
        whole = cpu.multiply(left, panels).copy()
        np.testing.assert_allclose(whole[:, :columns], left.astype(float) @ right, rtol=0, atol=rank * 1e-6)
        for first in range(0, rows, height):
            assert (
                cpu.multiply(left[first : first + height], panels).tobytes() == whole[first : first + height].tobytes()
            )
