"""The reference and the CPU kernels against casts that we did not write: torch's and ml_dtypes'."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from qconvert.backends.base import FloatTile, QuantizedTile, Scales
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.reference import TORCH_DTYPES
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, INT4, INT8
from qconvert.schemes.scheme import SCHEMES, TENSOR, Scheme
from tests.backends import parity
from tests.schemes.oracle import ML_DTYPES, every_value
from tests.sweeps import sample

pytestmark = pytest.mark.parametrize("backend", [parity.REFERENCE, CpuBackend()], ids=["reference", "cpu"])
UNIT = parity.dense([[1.0]], F32)


def widened(tile):
    return tile.bits.view(ML_DTYPES[tile.format]).astype(np.float32)


def unpacked(coded):
    if coded.element.bits != 4:
        return coded.codes
    return np.stack([coded.codes & 15, coded.codes >> 4], -1).reshape(len(coded.codes), -1)[:, : coded.columns]


def decoded(backend, tile, format):
    return parity.decode(backend, tile, format)[0].bits


def one_row(element, codes):
    packed = codes[0::2] | codes[1::2] << 4 if element.bits == 4 else codes
    return QuantizedTile(element, len(codes), packed[None], Scales((1, len(codes)), UNIT))


def inputs(element):
    return parity.every_finite_pattern(BF16), parity.every_finite_pattern(F16), parity.ties(element)


def encode_unscaled(backend, tile, element):
    top = element.top_code / 2 if element.is_integer else element.largest
    coded, _ = parity.encode(backend, tile, parity.scaling_for(Scheme(element, TENSOR), tile, F32, amax=top))
    assert widened(coded.scales.values).tolist() == [[1]]
    return unpacked(coded)


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1], ids=str)
def test_every_pattern_and_tie_gets_the_code_that_a_cast_gives(backend, element):
    for tile in inputs(element):
        codes, x = encode_unscaled(backend, tile, element), widened(tile).clip(-element.largest, element.largest)
        parity.assert_same_bytes(codes, x.astype(ML_DTYPES[element]).view(np.uint8), "codes")
        if element in TORCH_DTYPES:
            parity.assert_same_bytes(
                codes, torch.tensor(x).to(TORCH_DTYPES[element]).view(torch.uint8).numpy(), "codes"
            )


@pytest.mark.parametrize("element", [INT8, INT4], ids=str)
def test_integers_round_to_even_and_never_wrap(backend, element):
    half = element.midpoint
    for tile in inputs(element):
        expected = (np.rint(widened(tile)).clip(-half, half - 1) + half).astype(np.uint8)
        parity.assert_same_bytes(encode_unscaled(backend, tile, element), expected, "codes")


@pytest.mark.parametrize("element", [element for element in parity.ELEMENTS if not element.is_integer], ids=str)
def test_every_code_decodes_to_its_value_or_is_refused(backend, element):
    codes, values = np.arange(1 << element.bits, dtype=np.uint8), every_value(element)
    finite = np.isfinite(values)
    got = decoded(backend, one_row(element, codes[finite]), F32)[0]
    parity.assert_same_bytes(got, values[finite].view(np.uint32), "values")
    for code in codes[~finite]:
        assert parity.decode(backend, one_row(element, np.array([code])), F32)[1].peak == math.inf


@pytest.mark.parametrize("format", [E8M0, E4M3, F16, BF16], ids=str)
def test_every_scale_multiplies_by_its_value(backend, format):
    values = every_value(format)
    bits = np.flatnonzero(np.isfinite(values)).astype(f"u{format.bits // 8}")[:, None]
    ones = QuantizedTile(E4M3, 1, np.full(bits.shape, 0x38, np.uint8), Scales((1, 1), FloatTile(bits, format)))
    parity.assert_same_bytes(decoded(backend, ones, F32), values[bits].view(np.uint32), "values")


@pytest.mark.parametrize("format", [BF16, F16], ids=str)
def test_narrowing_rounds_every_midpoint_like_a_cast(backend, format):
    grid = every_value(format)[: format.top_code + 1].astype(np.float64)
    middles = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    x = np.stack([middles, -middles, np.nextafter(middles, np.inf), np.nextafter(middles, 0)])
    got = decoded(backend, FloatTile(x.view(np.uint32), F32), format)
    parity.assert_same_bytes(got, x.astype(ML_DTYPES[format]).view(np.uint16), "values")
    parity.assert_same_bytes(got, parity.dense(x, format).bits, "values")


def test_fp8_with_fp32_scales_is_the_usual_torch_recipe(backend):
    tile = parity.weights((64, 256))
    x = torch.tensor(widened(tile))
    scales = (x.abs().amax(1, keepdim=True) / 448).clamp(min=1e-10)
    codes = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    coded, _ = parity.encode(backend, tile, parity.scaling_for(SCHEMES["fp8-token"], tile, F32))
    parity.assert_same_bytes(widened(coded.scales.values), scales.numpy(), "scales")
    parity.assert_same_bytes(coded.codes, codes.view(torch.uint8).numpy(), "codes")
    parity.assert_same_bytes(decoded(backend, coded, BF16), parity.dense(codes.float() * scales).bits, "values")


def test_nvfp4_codes_are_chosen_against_the_stored_scale(backend):
    tile = parity.weights((64, 256))
    blocks = widened(tile).reshape(64, 16, 16)
    overall = np.float32(2688 / float(np.abs(blocks).max()))
    scales = (np.abs(blocks).max(2) / np.float32(6) * overall).clip(2.0**-9, 448).astype(ml_dtypes.float8_e4m3fn)
    codes = (blocks / (scales.astype(np.float32) / overall)[..., None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    coded, _ = parity.encode(backend, tile, parity.scaling_for(SCHEMES["nvfp4"], tile))
    assert coded.scales.global_scale == overall
    parity.assert_same_bytes(coded.scales.values.bits, scales.view(np.uint8), "scales")
    parity.assert_same_bytes(unpacked(coded), codes.view(np.uint8).reshape(64, 256), "codes")


@sample(element=["e4m3", "int4"])
@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1, INT8, INT4], ids=str)
def test_scales_that_no_rule_chose_are_used_as_they_are(backend, element):
    tile, given = parity.weights((8, 64)), parity.random_coded(element, (8, 64), (1, 32), F32)
    t = widened(tile) / widened(given.scales.values).repeat(32, 1)
    if element.is_integer:
        expected = (np.rint(t) + element.midpoint).clip(0, element.top_code).astype(np.uint8)
    else:
        expected = t.clip(-element.largest, element.largest).astype(ML_DTYPES[element]).view(np.uint8)
    parity.assert_same_bytes(unpacked(parity.encode_under(backend, tile, given)[0]), expected, "codes")
    parity.check_given_scales(backend, element)


def test_a_tally_adds_up_until_it_is_collected(backend):
    parity.check_tallies_add_up(backend)
