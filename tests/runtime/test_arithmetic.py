"""Values that break other converters."""

import math

import pytest
import torch

import qconvert
from qconvert.schemes.scheme import SCHEMES
from tests.checkpoints import CORE, DOWN, decode, int8_codes, load, normal, one_weight, relative_error
from tests.sweeps import TYPICAL_SCHEMES, sample


def convert(tmp_path, values, scheme, **options):
    out = tmp_path / "out.safetensors"
    record = qconvert.quantize(one_weight(tmp_path, values), scheme, output=out, overwrite=True, **options)
    assert record["passed"], record["findings"]
    return load(out), record["tensors"][0]


def back(tmp_path, dtype="float32"):
    out = tmp_path / "back.safetensors"
    assert qconvert.dequantize(tmp_path / "out.safetensors", dtype=dtype, output=out, overwrite=True)["passed"]
    return load(out)[f"{DOWN}.weight"]


@sample(scheme=TYPICAL_SCHEMES)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zeros_get_positive_scales_and_come_back_exact(tmp_path, scheme, dtype):
    partly = normal(256, 256, dtype=dtype)
    partly[200], partly[:128, :128] = 0, 0
    for values in (partly, torch.zeros_like(partly)):
        tensors, _ = convert(tmp_path, values, scheme)
        scale = tensors[f"{DOWN}.weight_scale"].float()
        assert scale.isfinite().all() and (scale > 0).all()
        assert (back(tmp_path)[values == 0] == 0).all()


def test_nvfp4_scale_bytes_are_never_nan(tmp_path):
    values = torch.full((1, 48), 0.1)
    values[0, :16], values[0, 16:32] = 0, 1e-9
    tensors, _ = convert(tmp_path, values, "nvfp4", scale_rule="max")
    assert tensors[f"{DOWN}.weight_scale"].view(torch.uint8).tolist() == [[1, 1, 0x7E]]
    tensors, _ = convert(tmp_path, values, "nvfp4", scale_rule="search")
    assert all(1 <= byte <= 0x7E for byte in tensors[f"{DOWN}.weight_scale"].view(torch.uint8).flatten())


@pytest.mark.parametrize("values", [normal(8, 256), (normal(8, 256).float() * 5e-5).half(), normal(8, 256) * 1e-25])
def test_no_floor_crushes_small_int8_rows(tmp_path, values):
    convert(tmp_path, values, "int8-row")
    assert relative_error(values, back(tmp_path)) < 0.01


def test_small_fp16_weights_keep_their_precision_in_nvfp4(tmp_path):
    values = normal(64, 256, dtype=torch.float32)
    values = (values * 0.0097 / values.abs().max()).half()
    _, row = convert(tmp_path, values, "nvfp4", scale_rule="max")
    assert 0.085 < row["relative_error"] < 0.1


def test_codes_are_chosen_against_the_stored_scale(tmp_path):
    # The second block's ideal scale, 17, is midway between 16 and 18 and is stored as 16. Against 17, 57 would be 3.
    values = torch.zeros(1, 32)
    values[0, 0], values[0, 16], values[0, 17] = 2688, 102, 57
    convert(tmp_path, values, "nvfp4", scale_rule="max")
    assert back(tmp_path)[0, 16:18].tolist() == [96, 64]


def test_power_of_two_scales_choose_the_codes_again(tmp_path):
    convert(tmp_path, normal(256, 256), "fp8-block128", scale_dtype="float32")
    before, out = back(tmp_path), tmp_path / "pow2.safetensors"
    assert qconvert.quantize(tmp_path / "out.safetensors", "fp8-block128", scale_rule="pow2", output=out)["passed"]
    tensors = load(out)
    assert (torch.frexp(tensors[f"{DOWN}.weight_scale"].float()).mantissa == 0.5).all()
    assert relative_error(before, decode(tensors, DOWN, "fp8-block128")) < 0.03


@pytest.mark.parametrize("scheme", CORE)
@pytest.mark.parametrize(("bad", "word"), [(math.nan, "NaN"), (-math.inf, "infinite")])
def test_a_non_finite_weight_is_refused_by_name_and_place(tmp_path, cli, scheme, bad, word):
    values = normal(130, 256)
    values[129, 17] = bad
    source = one_weight(tmp_path, values)
    before = source.read_bytes()
    status, _, err = cli("quantize", source, "--scheme", scheme)
    assert status == 2
    assert f"{DOWN}.weight[129, 17] is {word}" in err
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


def test_neighbours_that_an_outlier_zeroes_are_reported(tmp_path):
    values = normal(128, 128)
    values[3, 3] = 1e4
    _, row = convert(tmp_path, values, "fp8-block128", scale_dtype="float32")
    assert row["relative_error"] < 3e-4
    found = qconvert.verify(tmp_path / "out.safetensors", tmp_path / "weight.safetensors")["findings"]
    assert [(finding["code"], finding["subject"]) for finding in found] == [("flushed", f"{DOWN}.weight")]
    assert row["flushed_share"] == ((back(tmp_path) == 0) & (values != 0)).double().mean().item() > 0.5


@pytest.mark.parametrize("scheme", CORE[:-1])
@pytest.mark.parametrize("shape", [(576, 256), (130, 130), (1, 7), (0, 128), (5, 0)])
def test_ragged_and_empty_shapes_are_kept(tmp_path, scheme, shape):
    values = normal(*shape)
    tensors, _ = convert(tmp_path, values, scheme)
    if scheme == "fp8-block128":
        assert tensors[f"{DOWN}.weight_scale"].shape == tuple(math.ceil(size / 128) for size in shape)
    assert (tensors[f"{DOWN}.weight_scale"] > 0).all()
    assert torch.equal(back(tmp_path), decode(tensors, DOWN, scheme))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scales_and_codes_follow_the_contract(tmp_path, dtype):
    values = normal(64, 256, dtype=dtype)
    amax = values.float().abs().amax(1, keepdim=True)
    for scale_dtype, stored in ((None, dtype), ("float32", torch.float32)):
        tensors, _ = convert(tmp_path, values, "fp8-row", scale_dtype=scale_dtype)
        scale = tensors[f"{DOWN}.weight_scale"]
        assert scale.dtype == stored and torch.equal(scale, (amax / 448).to(stored))
        expected = (values.float() / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(tensors[f"{DOWN}.weight"].view(torch.uint8), expected.view(torch.uint8))
        tensors, _ = convert(tmp_path, values, "int8-row", scale_dtype=scale_dtype)
        scale = tensors[f"{DOWN}.weight_scale"]
        assert torch.equal(scale, (amax / 127.5).to(stored))
        assert torch.equal(int8_codes(tensors, DOWN), (values.float() / scale.float()).round().clamp(-128, 127).char())


def test_a_margin_leaves_headroom(tmp_path):
    tensors, _ = convert(tmp_path, normal(8, 128), "fp8-token", margin=2, scale_dtype="float32")
    assert (tensors[f"{DOWN}.weight"].float().abs().amax(1) == 112).all()


def test_overflowing_float16_is_an_error(tmp_path):
    values = normal(4, 128)
    values[2, 5] = 1e6
    convert(tmp_path, values, "fp8-token")
    with pytest.raises(qconvert.InputError, match=r"weight\[2, 5\] is .* overflows float16"):
        back(tmp_path, "float16")
