"""Schemes with a bias for each block, on the CPU against the reference."""

import numpy as np
import pytest

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.schemes.formats import BF16, F16, F32
from qconvert.schemes.scheme import MLX_SCHEMES
from tests.backends import parity
from tests.sweeps import sample

CPU = CpuBackend()
CASES = [("int4-group64-affine", BF16, 128), ("int3-group32-affine", F16, 72), ("int8-group128-affine", F32, 256)]


@sample(name=["int4-group64-affine", "int3-group32-affine"])
@pytest.mark.parametrize(("name", "scale_format", "columns"), CASES)
def test_the_kernels_give_the_references_bytes_and_the_search_is_no_worse(name, scale_format, columns):
    tile, errors = parity.weights((19, columns)), {}
    importance = np.random.default_rng(0).uniform(0.01, 1, columns).astype(np.float32)
    for rule in ("max", "search"):
        chosen = parity.scaling_for(MLX_SCHEMES[name], tile, scale_format, rule)
        parity.check_round_trip(CPU, tile, chosen, importance)
        coded, tally = parity.encode(CPU, tile, chosen)
        errors[rule] = tally.errors.ee
        assert tally.errors.steps <= 0.5001 and not parity.values(coded)[0].any()
    assert errors["search"] <= errors["max"]


def test_values_that_are_not_finite_show():
    parity.check_refusals(CPU, MLX_SCHEMES["int4-group32-affine"])
