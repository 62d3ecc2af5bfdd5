"""Checks that hold any backend to the reference. Each backend's test module runs them."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch

from qconvert.backends.base import ErrorSums, FloatTile, QuantizedTile, Scales, Tally, carrier, code_bytes
from qconvert.backends.reference import TORCH_DTYPES
from qconvert.backends.reference_backend import ReferenceBackend
from qconvert.rounding import rounder_for
from qconvert.schemes import formats
from qconvert.schemes.formats import BF16, E4M3, E8M0, F16, F32
from qconvert.schemes.scaling import ScaleRule
from tests.sweeps import some

REFERENCE = ReferenceBackend()
ELEMENTS = [
    *(formats.E4M3, formats.E5M2, formats.E4M3FNUZ, formats.E5M2FNUZ, formats.E2M1, formats.E2M3, formats.E3M2),
    *map(formats.integer, (2, 3, 4, 6, 8)),
]
RAGGED_SHAPES = [(1, 7), (130, 130), (5, 576), (3, 33), (192, 128)]


def dense(values, format=BF16):
    tensor = torch.as_tensor(values, dtype=torch.float32).to(TORCH_DTYPES[format]).contiguous()
    return FloatTile(tensor.flatten().view(torch.uint8).numpy().view(carrier(format)).reshape(tensor.shape), format)


def values(tile):
    return decode(REFERENCE, tile, F32, compare=False)[0].bits.view(np.float32)


def weights(shape, format=BF16, seed=0):
    """Heavy-tailed, with a zero row, a zero run, an outlier and a very small row where there is room."""
    rng = np.random.default_rng(seed)
    x = rng.standard_t(4, shape) * 0.02
    if shape[0] > 2:
        x[0], x[1, :32], x[2] = 0, 0, x[2] * 1e-4
        x[-1, -1] = 9
    return dense(x, format)


def every_finite_pattern(format):
    bits = np.arange(1 << 16, dtype=np.uint16)
    finite = (bits & 0x7FFF) <= format.top_code
    return FloatTile(np.where(finite, bits, 0).astype(np.uint16).reshape(256, 256), format)


def ties(element):
    """Every midpoint of the grid and its two FP32 neighbours, in one row whose scale under the max rule is 1."""
    grid = np.array(sorted({v for c in range(1 << element.bits) if not math.isnan(v := element.value(c))}), np.float32)
    middles = (grid[1:] + grid[:-1]) / 2
    top = element.top_code / 2 if element.is_integer else element.largest
    row = np.concatenate([middles, np.nextafter(middles, np.inf), np.nextafter(middles, -np.inf), [top, -top, -0.0]])
    return dense(row.clip(-top, top)[None], F32)


def scaling_for(scheme, tile, scale_format=BF16, rule="max", margin=0, divides=True, amax=None):
    """A rounder, and the number that it shares between tiles."""
    rounder = rounder_for(scheme, scheme.scale_format or scale_format, ScaleRule(rule, margin), divides)
    if not scheme.shares_scale:
        return rounder, None
    return rounder, np.array([rounder.shared(amax or REFERENCE.amax(tile))], np.float32)


def finish(backend, tile):
    """A result on the host, in memory of its own, and the tally."""
    return deepcopy(backend.download(tile)), backend.collect()


def encode(backend, tile, chosen, importance=None, compare=True):
    """`chosen` is from `scaling_for`."""
    (rounder, shared), x = chosen, backend.upload(tile)
    scales = rounder.choose_scales(backend, x, shared, importance)
    return finish(backend, backend.encode(x, scales, rounder.scaling.scheme.element, compare))


def encode_under(backend, tile, given):
    """Under the scales of the quantized tile `given`."""
    return finish(backend, backend.encode(backend.upload(tile), backend.upload(given).scales, given.element))


def decode(backend, tile, format, compare=True):
    return finish(backend, backend.decode(backend.upload(tile), format, compare))


def errors(backend, reference, candidate):
    return backend.errors(backend.upload(reference), backend.upload(candidate))


def amax(backend, tile):
    return backend.amax(backend.upload(tile))


def random_coded(element, shape, block, scale_format, seed=0, zeros=False):
    """Every finite code, under arbitrary scales."""
    rng = np.random.default_rng(seed)
    finite = [code for code in range(1 << element.bits) if not math.isnan(element.value(code))]
    codes = rng.permutation(np.resize(finite, shape[0] * (shape[1] + shape[1] % 2))).reshape(shape[0], -1)
    codes = codes[:, 0::2] | codes[:, 1::2] << 4 if element.bits == 4 else codes
    codes = np.ascontiguousarray(codes[:, : code_bytes(element, shape[1])], np.uint8)
    grid = (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    scales = dense(2.0 ** rng.uniform(-9, -1, grid), scale_format)
    points = rng.integers(0, 1 << element.bits, grid, dtype=np.uint8) if zeros else None
    overall = (np.array([3.5], np.float32), seed % 2 == 1) if scale_format == E4M3 else ()
    return QuantizedTile(element, shape[1], codes, Scales(block, scales, points, *overall))


def assert_same_bytes(got, expected, what):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    wrong = np.argwhere(got != expected)
    assert not len(wrong), (
        f"{len(wrong)} {what} differ, first at {wrong[0]}: {got[*wrong[0]]} for {expected[*wrong[0]]}"
    )


def assert_same_tile(got, expected):
    ours, theirs = got.scales, expected.scales
    assert (got.element, got.shape, ours.block) == (expected.element, expected.shape, theirs.block)
    assert (ours.values.format, ours.global_divides) == (theirs.values.format, theirs.global_divides)
    assert_same_bytes(ours.values.bits, theirs.values.bits, "scales")
    for field in ("zeros", "global_scale"):
        assert (getattr(ours, field) is None) == (getattr(theirs, field) is None), field
        if getattr(theirs, field) is not None:
            assert_same_bytes(getattr(ours, field), getattr(theirs, field), field)
    assert (ours.biases is None) == (theirs.biases is None)
    if theirs.biases:
        assert_same_bytes(ours.biases.bits, theirs.biases.bits, "biases")
    assert_same_bytes(got.codes, expected.codes, "codes")


def assert_same_errors(got, expected):
    assert (got.count, got.clipped, got.flushed) == (expected.count, expected.clipped, expected.flushed)
    for field in ("xx", "ee", "largest", "steps"):
        assert getattr(got, field) == pytest.approx(getattr(expected, field), rel=1e-4, abs=0), field
    assert got.xe == pytest.approx(expected.xe, abs=1e-5 * math.sqrt(expected.xx * expected.ee))


def assert_same_tally(got, expected):
    """A backend may give up on sums that FP32 cannot hold, but must then say so."""
    assert (got.peak, got.errors.count, got.flagged) == (expected.peak, expected.errors.count, False)
    if got.errors.is_reliable:
        assert_same_errors(got.errors, expected.errors)
    else:
        assert not 1e-19 < expected.errors.xx + expected.errors.ee < 1e37


def check_encode(backend, tile, chosen, importance=None):
    expected, expected_tally = encode(REFERENCE, tile, chosen, importance)
    got, tally = encode(backend, tile, chosen, importance)
    assert_same_tile(got, expected)
    assert_same_tally(tally, expected_tally)
    got, tally = encode(backend, tile, chosen, importance, compare=False)
    assert_same_tile(got, expected)
    assert tally == Tally()
    return expected


def check_given_scales(backend, element):
    """Scales that no rule chose, as a calibrated method's are: most are too small or too large for their blocks."""
    cases = [((16, 33), (1, 16), E4M3), ((4, 64), (1, 16), E4M3), ((9, 64), (1, 32), E8M0), ((70, 40), (32, 32), F32)]
    cases += [((4, 100), (1, 100), F16), ((5, 1100), (5, 1100), BF16)]
    for seed, (shape, block, scale_format) in enumerate(cases):
        given = random_coded(element, shape, block, scale_format, seed, zeros=element.is_integer and seed % 2 == 0)
        ordinary = values(weights(shape, seed=seed)) * element.largest
        huge = np.where(np.abs(ordinary) > element.largest / 30, np.copysign(3e38, ordinary), ordinary)
        for tile in (dense(ordinary), dense(huge)):
            (got, tally), (expected, expected_tally) = (encode_under(b, tile, given) for b in (backend, REFERENCE))
            assert_same_bytes(got.scales.values.bits, given.scales.values.bits, "scales")
            assert_same_tile(got, expected)
            assert_same_tally(tally, expected_tally)


def check_decode(backend, tile, format):
    expected, expected_tally = decode(REFERENCE, tile, format)
    got, tally = decode(backend, tile, format)
    assert_same_bytes(got.bits, expected.bits, "values")
    assert_same_tally(tally, expected_tally)
    got, tally = decode(backend, tile, format, compare=False)
    assert_same_bytes(got.bits, expected.bits, "values")
    assert (tally.peak, tally.errors) == (expected_tally.peak, ErrorSums())


def check_compare(backend, reference, candidate):
    assert_same_errors(errors(backend, reference, candidate), errors(REFERENCE, reference, candidate))


def check_round_trip(backend, tile, chosen, importance=None):
    coded = check_encode(backend, tile, chosen, importance)
    check_decode(backend, coded, BF16)
    check_compare(backend, tile, coded)
    assert amax(backend, tile) == REFERENCE.amax(tile)


def check_tallies_add_up(backend):
    tiles = [weights((4, 40 + seed), seed=seed) for seed in range(3)]
    for tile in tiles:
        backend.download(backend.decode(backend.upload(tile), F16))
    assert_same_tally(backend.collect(), sum((decode(REFERENCE, tile, F16)[1] for tile in tiles), Tally()))
    assert backend.collect() == Tally()


def check_every_code(backend, element):
    cases = [((16, 33), (1, 16), E4M3), ((9, 64), (1, 32), E8M0), ((70, 40), (32, 32), F32), ((4, 100), (1, 100), F16)]
    for seed, (shape, block, scale_format) in enumerate(cases):
        tile = random_coded(element, shape, block, scale_format, seed, zeros=element.is_integer and seed > 1)
        for format in some((BF16, F32) if element.largest > 1000 else (BF16, F16, F32), 1, (element.name, seed)):
            check_decode(backend, tile, format)
        assert amax(backend, tile) == REFERENCE.amax(tile)


def check_refusals(backend, scheme):
    """NaN and infinity always show in the tally, whether as a weight, as a code, as a scale or through overflow."""
    clean = weights((4, 40))
    for bad in (math.nan, math.inf, -math.inf):
        x = values(clean).copy()
        x[3, 38] = bad
        for rule in ("max", "search"):
            assert not math.isfinite(encode(backend, dense(x), scaling_for(scheme, clean, rule=rule))[1].errors.ee)
        assert amax(backend, dense(x, F16)) == math.inf
        backend.compare(backend.upload(clean), backend.upload(dense(x)))
        assert not math.isfinite(backend.collect().errors.ee)
        assert not math.isfinite(errors(backend, dense(x), clean).ee)
    for element, code in ((E4M3, 0xFF), (formats.E5M2, 0x7C), (formats.E4M3FNUZ, 0x80)):
        tile = random_coded(element, (2, 32), (1, 32), F32)
        tile.codes[1, 5] = code
        assert decode(backend, tile, F32)[1].peak == math.inf
    tile = random_coded(formats.E2M1, (2, 32), (1, 32), E8M0)
    tile.scales.values.bits[1] = 255
    assert amax(backend, tile) == math.inf
    assert decode(backend, dense([[1.0, 65520.0]], F32), F16)[1].peak == F16.overflow
    check_decode(backend, dense([[1e-8, 65519.9]], F32), F16)
