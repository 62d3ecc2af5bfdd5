"""What the rules promise, seen through the reference."""

import numpy as np
import pytest

from qconvert.errors import InputError
from qconvert.schemes.formats import BF16, F16, F32
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import NVFP4, SCHEMES
from tests.backends import parity

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)


def encode(scheme, tile, *options, importance=None, **named):
    return parity.encode(parity.REFERENCE, tile, parity.scaling_for(scheme, tile, *options, **named), importance)[0]


@pytest.mark.parametrize(
    ("name", "scale"),
    [("int8-row", 3 / 127.5), ("int4-group32", 3 / 7.5), ("int8-row-asym", 4 / 255), ("fp8-token", 3 / 448)],
)
def test_the_max_rule_and_its_margin(name, scale):
    tile = parity.dense([[3, -1, 0.5]])
    for margin in (0, 3):
        assert parity.values(encode(SCHEMES[name], tile, F32, margin=margin).scales.values) == np.float32(
            scale * 2**margin
        )


@pytest.mark.parametrize(("amax", "scale"), [(4, 1), (6.97, 1), (7, 2), (3.99, 1), (3.4, 0.5)])
def test_an_mx_exponent_goes_up_from_a_significand_of_one_and_three_quarters(amax, scale):
    assert parity.values(encode(SCHEMES["mxfp4"], parity.dense([[amax]], F32)).scales.values) == scale


@every_scheme
@pytest.mark.parametrize("format", [BF16, F16], ids=str)
def test_zeros_get_a_finite_positive_scale_and_come_back(scheme, format):
    coded = encode(scheme, parity.dense(np.zeros((2, 40)), format), format)
    assert (parity.values(coded.scales.values) > 0).all()
    assert not parity.values(coded).any()


@pytest.mark.parametrize("name", ["fp8-block128", "int8-row", "mxfp8"])
def test_power_of_two_scales_never_clip(name):
    tile = parity.weights((16, 256))
    coded = encode(SCHEMES[name], tile, F32, "pow2")
    assert (np.frexp(parity.values(coded.scales.values))[0] == 0.5).all()
    assert parity.REFERENCE.errors(tile, coded).clipped == 0


@every_scheme
def test_search_is_never_worse_than_max_on_its_own_objective(scheme):
    rng = np.random.default_rng(2)
    tile, importance = parity.dense(rng.standard_t(4, (32, 256))), rng.random(256, np.float32) ** 4
    plain, searched = (
        (
            importance
            * (parity.values(encode(scheme, tile, BF16, rule, importance=importance)) - parity.values(tile)) ** 2
        )
        for rule in ("max", "search")
    )
    slack = 0.9 if scheme.element.bits == 4 and scheme.name != "mxfp4" else 1
    assert searched.sum() <= plain.sum() * slack


def test_a_small_fp16_tensor_keeps_its_values_in_nvfp4():
    tile = parity.dense(np.random.default_rng(0).standard_normal((16, 256)).clip(-4, 4) * 0.0097 / 4, F16)
    errors = parity.REFERENCE.errors(tile, encode(NVFP4, tile))
    assert 0.08 < (errors.ee / errors.xx) ** 0.5 < 0.11


def test_rules_that_cannot_be_met_are_refused():
    with pytest.raises(InputError, match="no scale rule"):
        ScaleRule("mse")
    for margin in (-1, 9):
        with pytest.raises(InputError, match="--margin"):
            ScaleRule("max", margin)
