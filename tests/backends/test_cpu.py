import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qconvert
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, INT4, INT8
from qconvert.schemes.scheme import ROW, SCHEMES, Scheme
from tests.backends import parity

CPU = CpuBackend()
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)


@every_scheme
def test_ragged_shapes_match_the_reference(scheme):
    for seed, shape in enumerate(parity.RAGGED_SHAPES):
        format = (BF16, F16, F32)[seed % 3]
        tile = parity.weights(shape, format, seed)
        parity.check_round_trip(CPU, tile, parity.scaling_for(scheme, tile, format, divides=seed % 2 == 0))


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


@pytest.mark.parametrize("element", parity.ELEMENTS, ids=str)
def test_every_code_decodes_like_the_reference(element):
    parity.check_every_code(CPU, element)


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


@every_scheme
def test_a_quantized_tile_is_encoded_and_compared_directly(scheme):
    source = parity.random_coded(E4M3, (130, 200), (128, 128), F32)
    parity.check_round_trip(CPU, source, parity.scaling_for(scheme, source))
    parity.check_compare(CPU, source, parity.REFERENCE.decode(source, BF16))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_statistics_hold_where_squares_leave_fp32(size):
    tile = parity.dense(parity.values(parity.weights((4, 64))) * size)
    parity.check_round_trip(CPU, tile, parity.scaling_for(SCHEMES["int8-row"], tile))


@pytest.mark.parametrize("name", ["fp8-tensor", "int8-row-asym", "nvfp4"])
def test_non_finite_values_are_refused(name):
    parity.check_refusals(CPU, SCHEMES[name])
    parity.check_refusals(parity.REFERENCE, SCHEMES[name])


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="other processors all convert FP16")
def test_a_processor_with_no_vector_extensions_gives_the_same_values(tmp_path):
    """Such as a virtual machine's default one, which cannot convert FP16 either."""
    script = """
from qconvert.backends.cpu import backend, simd
from tests.backends.parity import *
assert not simd.HAS_HALVES
cpu = backend.CpuBackend()
check_decode(cpu, every_finite_pattern(F16), F32)
for element in (E4M3, formats.E5M2, formats.E2M1):
    check_decode(cpu, random_coded(element, (8, 32), (1, 32), F32), F32)
assert math.isnan(cpu.amax(FloatTile(np.full((1, 16), 0xFF, np.uint8), E4M3)))
"""
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | plain, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_cached_kernel_serves_until_any_source_that_it_inlines_changes(tmp_path):
    package = shutil.copytree(
        Path(qconvert.__file__).parent, tmp_path / "qconvert", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = """
import numpy as np
from qconvert.backends.cpu import kernels, operands
from qconvert.schemes.formats import F32
from qconvert.schemes.scaling import ScaleRule, scaling
from qconvert.schemes.scheme import SCHEMES
scales = np.full(16, 448, np.float32)
kernels.choose_scales(scales, 16, operands.rule_of(scaling(SCHEMES["fp8-token"], F32, ScaleRule())))
print(scales[0], len(kernels.choose_scales.stats.cache_hits))
"""

    def run():
        return subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    assert [run(), run()] == [b"1.0 0\n", b"1.0 1\n"]
    with (package / "backends" / "cpu" / "elements.py").open("a") as file:
        file.write("@_helper\ndef nearest_scale(ideal, rule):\n    return ideal * 2.0\n")
    assert run() == b"2.0 0\n"
