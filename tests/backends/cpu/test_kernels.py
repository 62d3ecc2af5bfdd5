import os
import subprocess
import sys

import numpy as np
import pytest

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, INT4, INT8
from qconvert.schemes.scheme import ROW, SCHEMES, Scheme
from tests.backends import parity
from tests.sweeps import TYPICAL_SCHEMES, sample, some

CPU = CpuBackend()
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)


@sample(scheme=["int8-row-asym", "fp8-block128", "nvfp4"])
@every_scheme
def test_ragged_shapes_match_the_reference(scheme):
    for seed, shape in some(enumerate(parity.RAGGED_SHAPES), 2, scheme):
        format = (BF16, F16, F32)[seed % 3]
        tile = parity.weights(shape, format, seed)
        parity.check_round_trip(CPU, tile, parity.scaling_for(scheme, tile, format, divides=seed % 2 == 0))


@sample(scheme=TYPICAL_SCHEMES)
@every_scheme
@pytest.mark.parametrize("format", [BF16, F16], ids=str)
def test_every_bit_pattern_encodes_like_the_reference(scheme, format):
    tile = parity.every_finite_pattern(format)
    for scale_format in (format, F32):
        parity.check_encode(CPU, tile, parity.scaling_for(scheme, tile, scale_format))


@pytest.mark.parametrize("source", [BF16, F16], ids=str)
def test_every_bit_pattern_widens_and_comes_back(source):
    tile = parity.every_finite_pattern(source)
    for format in (F32, BF16, source):
        parity.check_decode(CPU, tile, format)


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, INT8, INT4], ids=str)
def test_ties_round_like_the_reference(element):
    tile = parity.ties(element)
    parity.check_encode(CPU, tile, parity.scaling_for(Scheme(element, ROW), tile, F32))


@sample(element=["e4m3", "int4"])
@pytest.mark.parametrize("element", parity.ELEMENTS, ids=str)
def test_every_code_decodes_like_the_reference(element):
    parity.check_every_code(CPU, element)


@sample(element=["int4"])
@pytest.mark.parametrize("element", [E4M3, E2M1, INT4], ids=str)
def test_encoding_takes_any_scales(element):
    parity.check_given_scales(CPU, element)


def test_tallies_add_up():
    parity.check_tallies_add_up(CPU)


@sample(scheme=["int8-row-asym", "fp8-block128", "nvfp4"])
@every_scheme
def test_every_scale_rule_matches_the_reference(scheme):
    tile = parity.weights((131, 200))
    importance = (np.random.default_rng(1).random(200) ** 4).astype(np.float32)
    for scale_format in (BF16, F16, F32):
        parity.check_round_trip(CPU, tile, parity.scaling_for(scheme, tile, scale_format, "search"), importance)
    parity.check_encode(CPU, tile, parity.scaling_for(scheme, tile, rule="search", divides=False))
    parity.check_encode(CPU, tile, parity.scaling_for(scheme, tile, margin=2))
    if not scheme.global_scale:
        parity.check_encode(CPU, tile, parity.scaling_for(scheme, tile, E8M0, "pow2"))
    extremes = parity.every_finite_pattern(BF16)
    parity.check_encode(CPU, extremes, parity.scaling_for(scheme, extremes, rule="search"))


@sample(scheme=["fp8-token", "nvfp4"])
@every_scheme
def test_a_quantized_tile_is_encoded_and_compared_directly(scheme):
    source = parity.random_coded(E4M3, (130, 200), (128, 128), F32)
    parity.check_round_trip(CPU, source, parity.scaling_for(scheme, source))
    parity.check_compare(CPU, source, parity.decode(parity.REFERENCE, source, BF16)[0])


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_statistics_hold_where_squares_leave_fp32(size):
    tile = parity.dense(parity.values(parity.weights((4, 64))) * size)
    parity.check_round_trip(CPU, tile, parity.scaling_for(SCHEMES["int8-row"], tile))


@sample(name=["int8-row-asym", "nvfp4"])
@pytest.mark.parametrize("name", ["fp8-tensor", "int8-row-asym", "nvfp4"])
def test_non_finite_values_are_refused(name):
    parity.check_refusals(CPU, SCHEMES[name])
    parity.check_refusals(parity.REFERENCE, SCHEMES[name])


@sample(features=[""])
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="other processors all convert FP16")
@pytest.mark.parametrize("features", ["", "+avx2,+f16c,+fma"])
def test_a_processor_with_fewer_vector_extensions_gives_the_same_values(tmp_path, features):
    """A virtual machine's default one cannot even convert FP16."""
    script = """
import os
from qconvert.backends.cpu import backend, simd
from qconvert.schemes.scheme import SCHEMES
from tests.backends.parity import *
from tests.sweeps import some
assert not simd.HAS_AVX512 and simd.HAS_HALVES == bool(os.environ['NUMBA_CPU_FEATURES'])
cpu = backend.CpuBackend()
check_decode(cpu, every_finite_pattern(F16), F32)
for element in (E4M3, formats.E5M2, formats.E2M1):
    check_decode(cpu, random_coded(element, (8, 32), (1, 32), F32), F32)
assert cpu.amax(FloatTile(np.full((1, 16), 0xFF, np.uint8), E4M3)) == math.inf
for name in some(['nvfp4', 'int4-group32-asym'], 1, 0):
    tile = weights((5, 64))
    check_round_trip(cpu, tile, scaling_for(SCHEMES[name], tile, rule='search'))
"""
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | plain, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("seed", range(3))
def test_nvfp4s_estimated_costs_choose_as_the_exact_ones_do(seed):
    """Rows span the scales' whole range, subnormal ones too, and half of them lie on a grid, where candidates tie."""
    rng = np.random.default_rng(seed)
    values = rng.standard_t(4, (96, 1040))
    values[::2] = np.round(values[::2] * 2)
    tile = parity.dense(values * 2.0 ** -rng.integers(0, 22, (96, 1)))
    importance = (rng.random(1040) ** 4).astype(np.float32)
    parity.check_round_trip(CPU, tile, parity.scaling_for(SCHEMES["nvfp4"], tile, rule="search"), importance)
