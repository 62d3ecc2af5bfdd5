"""Every test runs twice: under Triton's interpreter, and on a GPU where there is one."""

import math

import numpy as np
import pytest

from qconvert.backends.base import FloatTile
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, INT4, INT8
from qconvert.schemes.scheme import ROW, SCHEMES, TENSOR, Scheme
from tests.backends import parity
from tests.sweeps import TYPICAL_SCHEMES, sample

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
# The interpreter's time goes by programs, not by values. A GPU always runs with the real sizes.
large_patches = pytest.mark.parametrize("patch_values", [65536], ids=["large"])


def importance(columns):
    return (np.random.default_rng(1).random(columns) ** 4).astype(np.float32)


@sample(scheme=TYPICAL_SCHEMES)
@every_scheme
def test_tiles_of_several_patches_match_the_reference(backend, scheme):
    tile = parity.weights((131, 130) if scheme.block == (128, 128) else (18, 290))
    parity.check_round_trip(backend, tile, parity.scaling_for(scheme, tile))


@sample(2)
@pytest.mark.parametrize("name", ["int8-row-asym", "fp8-tensor", "fp8-group128", "fp8-block128", "nvfp4"])
@large_patches
def test_ragged_shapes_match_the_reference(backend, name):
    scheme = SCHEMES[name]
    for seed, shape in enumerate(parity.RAGGED_SHAPES):
        format = (BF16, F16, F32)[seed % 3]
        tile = parity.weights(shape, format, seed)
        parity.check_round_trip(backend, tile, parity.scaling_for(scheme, tile, format, divides=seed % 2 == 0))


@sample(scheme=["fp8-token", "int4-group32-asym", "mxfp4"])
@every_scheme
@large_patches
def test_every_bit_pattern_encodes_like_the_reference(backend, scheme):
    for format, scale_format in ((BF16, BF16), (F16, F16), (BF16, F32)):
        tile = parity.every_finite_pattern(format)
        parity.check_encode(backend, tile, parity.scaling_for(scheme, tile, scale_format))


@sample(1)
@pytest.mark.parametrize("top", [0x3400, 0x3E11, 0x4A7F], ids=hex)
@pytest.mark.parametrize("divides", [True, False])
@large_patches
def test_nvfp4_of_ordinary_range_encodes_like_the_reference(backend, top, divides):
    """Such tiles take a kernel of their own. Sorted patterns reach every scale, and shuffled ones every code."""
    bits = parity.every_finite_pattern(BF16).bits
    kept = np.where(bits & 0x7FFF <= top, bits, bits & 0x8000).ravel()
    near = (top - np.random.default_rng(top).integers(0, 600, kept.size) | kept & 0x8000).astype(np.uint16)
    tile = FloatTile(np.concatenate([kept, near, kept[:16]]).reshape(-1, 48), BF16)
    for margin in (0, 3):
        parity.check_encode(backend, tile, parity.scaling_for(SCHEMES["nvfp4"], tile, margin=margin, divides=divides))


@sample(1)
@pytest.mark.parametrize("source", [BF16, F16], ids=str)
@large_patches
def test_every_bit_pattern_widens_and_comes_back(backend, source):
    for format in (F32, BF16, source):
        parity.check_decode(backend, parity.every_finite_pattern(source), format)


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, INT8, INT4], ids=str)
def test_ties_round_like_the_reference(backend, element):
    tile = parity.ties(element)
    parity.check_encode(backend, tile, parity.scaling_for(Scheme(element, ROW), tile, F32))


@sample(4)
@pytest.mark.parametrize("element", parity.ELEMENTS, ids=str)
def test_every_code_decodes_like_the_reference(backend, element):
    parity.check_every_code(backend, element)


@sample(2)
@pytest.mark.parametrize("format", [E4M3, E8M0, F16, BF16], ids=str)
@large_patches
def test_every_scale_decodes_like_the_reference(backend, format):
    """Negative and subnormal ones too, which other tools' files may hold."""
    tile = parity.random_coded(E2M1, (256, 256 * 16 if format.bits == 16 else 16), (1, 16), format)
    tile.codes[:] &= 0xAA  # at most 1, so that the largest scales do not overflow
    patterns = np.arange(1 << format.bits)
    finite = patterns % (format.midpoint if format.signed else 256) <= format.top_code
    tile.scales.values.bits[:] = (patterns * finite).reshape(256, -1)
    parity.check_decode(backend, tile, F32)


@sample(scheme=["int8-row-asym", "fp8-block128", "nvfp4"])
@every_scheme
@large_patches
def test_every_scale_rule_matches_the_reference(backend, scheme):
    tile = parity.weights((131, 200))
    scale_format = (BF16, F16, F32)[list(SCHEMES).index(scheme.name) % 3]
    parity.check_encode(backend, tile, parity.scaling_for(scheme, tile, scale_format, "search"), importance(200))
    parity.check_encode(backend, tile, parity.scaling_for(scheme, tile, margin=2))
    if not scheme.global_scale:
        parity.check_encode(backend, tile, parity.scaling_for(scheme, tile, E8M0, "pow2"))


@sample(name=["int4-group32"])
@pytest.mark.parametrize("name", ["int8-row-asym", "fp8-e5m2-group128", "int4-group32", "nvfp4", "mxfp8"])
@large_patches
def test_the_search_holds_at_the_ends_of_the_range(backend, name):
    scheme, extremes = SCHEMES[name], parity.every_finite_pattern(BF16)
    parity.check_encode(backend, extremes, parity.scaling_for(scheme, extremes, rule="search", divides=False))


@sample(2)
@pytest.mark.parametrize("name", ["int8-row", "fp8-tensor", "fp8-block128", "int4-group64-asym", "nvfp4"])
@large_patches
def test_a_quantized_tile_is_encoded_and_compared_directly(backend, name):
    scheme = SCHEMES[name]
    source = parity.random_coded(E4M3, (130, 300), (128, 128), F32)
    parity.check_round_trip(backend, source, parity.scaling_for(scheme, source))
    parity.check_compare(backend, source, parity.decode(parity.REFERENCE, source, BF16)[0])


def test_packed_codes_with_an_odd_row_are_encoded_again(backend):
    source = parity.random_coded(INT4, (5, 301), (1, 32), F16, zeros=True)
    for name in ("nvfp4", "int4-group64-asym", "fp8-block128"):
        parity.check_round_trip(backend, source, parity.scaling_for(SCHEMES[name], source))


@sample(4)
@pytest.mark.parametrize("rule", ["max", "search"])
@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        (SCHEMES["int8-row-asym"], (1, 40001)),
        (SCHEMES["fp8-token"], (2, 16400)),
        (Scheme(INT4, ROW), (1, 16385)),
        (Scheme(E4M3, (256, 256)), (100, 260)),
        (Scheme(INT8, (48, 16)), (50, 40)),
        (Scheme(INT8, TENSOR, zero_point=True), (70, 300)),
    ],
    ids=str,
)
def test_blocks_of_any_size_match_the_reference(backend, scheme, shape, rule):
    tile = parity.weights(shape)
    parity.check_encode(backend, tile, parity.scaling_for(scheme, tile, rule=rule), importance(shape[1]))


@sample(1)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_statistics_hold_where_squares_leave_fp32(backend, size):
    tile = parity.dense(parity.values(parity.weights((4, 64))) * size)
    parity.check_round_trip(backend, tile, parity.scaling_for(SCHEMES["int8-row"], tile))


@sample(name=["nvfp4"])
@pytest.mark.parametrize("name", ["fp8-tensor", "int8-row-asym", "nvfp4"])
def test_non_finite_values_are_refused(backend, name):
    parity.check_refusals(backend, SCHEMES[name])


@sample(2)
@pytest.mark.parametrize("place", range(0, 16, 3))
def test_a_nan_anywhere_in_a_whole_nvfp4_block_is_refused(backend, place):
    tile = parity.weights((4, 32))
    chosen = parity.scaling_for(SCHEMES["nvfp4"], tile)
    tile.bits[3, place] = 0xFFC0
    assert math.isnan(parity.encode(backend, tile, chosen)[1].errors.ee)


def test_a_nan_at_the_far_end_of_a_long_row_is_refused(backend):
    tile = FloatTile(np.zeros((1, 20000), np.uint16), BF16)
    tile.bits[0, -1] = 0xFFC0
    assert math.isnan(parity.encode(backend, tile, parity.scaling_for(SCHEMES["int8-row"], tile))[1].errors.ee)


@sample(2)
@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, INT8, INT4], ids=str)
@large_patches
def test_scales_that_no_rule_chose_are_used_as_they_are(backend, element):
    parity.check_given_scales(backend, element)


def test_a_tally_adds_up_until_it_is_collected(backend):
    parity.check_tallies_add_up(backend)


@sample(3)
@pytest.mark.parametrize("blocks", [1, 128, 129, 1024, 1025, 2500])
def test_nvfp4_ends_on_any_turn_of_any_program(backend, blocks):
    tile = parity.weights((blocks, 16))
    chosen = parity.scaling_for(SCHEMES["nvfp4"], tile)
    got, expected = (parity.encode(each, tile, chosen, compare=False)[0] for each in (backend, parity.REFERENCE))
    parity.assert_same_tile(got, expected)
