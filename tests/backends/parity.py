"""Checks that hold any backend to the reference. Each backend's test module runs them."""

import math

import numpy as np
import pytest
import torch

from qconvert.backends.base import FloatTile, NonFiniteError, QuantizedTile, carrier, code_bytes
from qconvert.backends.reference import TORCH_DTYPES, ReferenceBackend
from qconvert.schemes import formats
from qconvert.schemes.formats import BF16, E4M3, E8M0, F16, F32
from qconvert.schemes.scaling import ScaleRule, scaling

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
    return REFERENCE.decode(tile, F32).bits.view(np.float32)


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


def scaling_for(scheme, tile, scale_format=BF16, rule="max", margin=0, divides=True):
    amax = REFERENCE.amax(tile) if scheme.shares_scale else None
    return scaling(scheme, scheme.scale_format or scale_format, ScaleRule(rule, margin), amax, divides)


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
    return QuantizedTile(
        element, shape[1], codes, block, scales, points, *((3.5, seed % 2) if scale_format == E4M3 else ())
    )


def assert_same_bytes(got, expected, what):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    wrong = np.argwhere(got != expected)
    assert not len(wrong), (
        f"{len(wrong)} {what} differ, first at {wrong[0]}: {got[*wrong[0]]} for {expected[*wrong[0]]}"
    )


def check_encode(backend, tile, chosen, importance=None):
    got, expected = backend.encode(tile, chosen, importance), REFERENCE.encode(tile, chosen, importance)
    assert_same_bytes(got.scales.bits, expected.scales.bits, "scales")
    if expected.zeros is not None:
        assert_same_bytes(got.zeros, expected.zeros, "zero points")
    assert_same_bytes(got.codes, expected.codes, "codes")
    assert (got.block, got.global_scale, got.global_divides) == (
        expected.block,
        chosen.global_scale,
        chosen.global_divides,
    )
    return expected


def check_decode(backend, tile, format):
    assert_same_bytes(backend.decode(tile, format).bits, REFERENCE.decode(tile, format).bits, "values")


def check_compare(backend, reference, candidate):
    got, expected = backend.compare(reference, candidate), REFERENCE.compare(reference, candidate)
    assert (got.count, got.clipped, got.flushed) == (expected.count, expected.clipped, expected.flushed)
    for field in ("xx", "ee", "largest", "steps"):
        assert getattr(got, field) == pytest.approx(getattr(expected, field), rel=1e-4, abs=0), field
    assert got.xe == pytest.approx(expected.xe, abs=1e-5 * math.sqrt(expected.xx * expected.ee))


def check_round_trip(backend, tile, chosen, importance=None):
    coded = check_encode(backend, tile, chosen, importance)
    check_decode(backend, coded, BF16)
    check_compare(backend, tile, coded)
    assert backend.amax(tile) == REFERENCE.amax(tile)


def check_every_code(backend, element):
    cases = [((16, 33), (1, 16), E4M3), ((9, 64), (1, 32), E8M0), ((70, 40), (32, 32), F32), ((4, 100), (1, 100), F16)]
    for seed, (shape, block, scale_format) in enumerate(cases):
        tile = random_coded(element, shape, block, scale_format, seed, zeros=element.is_integer and seed > 1)
        for format in (BF16, F32) if element.largest > 1000 else (BF16, F16, F32):
            check_decode(backend, tile, format)
        assert backend.amax(tile) == REFERENCE.amax(tile)


def check_refusals(backend, scheme):
    """NaN and infinity never pass, whether as a weight, as a code, as a scale or through overflow."""
    clean = weights((4, 40))
    for bad in (math.nan, math.inf, -math.inf):
        x = values(clean).copy()
        x[3, 38] = bad
        with pytest.raises(NonFiniteError):
            backend.encode(dense(x), scaling_for(scheme, clean))
        assert not math.isfinite(backend.amax(dense(x, F16)))
        assert not math.isfinite(backend.compare(clean, dense(x)).ee)
    for element, code in ((E4M3, 0xFF), (formats.E5M2, 0x7C), (formats.E4M3FNUZ, 0x80)):
        tile = random_coded(element, (2, 32), (1, 32), F32)
        tile.codes[1, 5] = code
        with pytest.raises(NonFiniteError):
            backend.decode(tile, F32)
    tile = random_coded(formats.E2M1, (2, 32), (1, 32), E8M0)
    tile.scales.bits[1] = 255
    assert not math.isfinite(backend.amax(tile))
    with pytest.raises(NonFiniteError):
        backend.decode(dense([[1.0, 65520.0]], F32), F16)
    check_decode(backend, dense([[1e-8, 65519.9]], F32), F16)
