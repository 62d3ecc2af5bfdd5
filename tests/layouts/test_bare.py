"""Weights and scales with no config."""

import pytest
import torch

import qconvert
from qconvert import InputError
from tests.layouts.files import (
    E4M3,
    assert_same,
    assert_same_bytes,
    decode,
    exponents,
    fp4_values,
    fp8,
    powers,
    quantize,
    raw,
    read,
    save,
    scaled,
    scales,
)

FP8_DTYPES = [E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


def codes_and_values(kind):
    if kind in ("U8", "F4"):
        pairs = raw(24, 20)
        return pairs.view(torch.float4_e2m1fn_x2) if kind == "F4" else pairs, fp4_values(pairs)
    codes = raw(24, 40).view(torch.int8) if kind == "I8" else fp8(24, 40, dtype=kind)
    return codes, codes.float()


@pytest.mark.parametrize("kind", [*FP8_DTYPES, "I8", "U8", "F4"], ids=str)
def test_every_dtype_takes_scalar_row_column_and_block_scales(kind, tmp_path):
    (codes, values), tensors, expected = codes_and_values(kind), {}, {}
    for name, shape, stored, block in [
        ("scalar", (1, 1), (), (24, 40)),
        ("row", (24, 1), (24, 1), (1, 40)),
        ("flat_row", (24, 1), (24,), (1, 40)),
        ("column", (1, 40), (1, 40), (24, 1)),
        ("flat_column", (1, 40), (40,), (24, 1)),
        ("block", (3, 4), (3, 4), (10, 12)),
    ]:
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scales(*shape).reshape(stored)}
        expected[f"{name}.weight"] = scaled(values, scales(*shape), *block)
    assert_same(decode(save(tmp_path, tensors), block_size=(10, 12)), expected)


@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        *(("a.weight", f"a.{last}") for last in ("weight_scale", "weight_scale_inv", "scale_weight", "scale")),
        ("weight", "weight_scale"),
        ("table", "table_scale"),
    ],
)
def test_every_known_scale_name_multiplies_and_none_is_left(weight, scale, tmp_path):
    path = save(tmp_path, {weight: fp8(4, 8), scale: torch.tensor(100.0)})
    assert_same(decode(path), {weight: fp8(4, 8).float() * 100})
    assert_same(decode(path, scale_divides=True), {weight: fp8(4, 8).float() / 100})


def test_the_block_size_is_asked_for_and_never_divided_out(tmp_path):
    path = save(tmp_path, {"a.weight": fp8(192, 128), "a.weight_scale_inv": torch.tensor([[1.0], [100.0]])})
    with pytest.raises(InputError, match=r"a\.weight_scale_inv.*--block-size, such as 128x128"):
        decode(path)
    with pytest.raises(InputError, match=r"does not fit blocks of 32x32"):
        decode(path, block_size=(32, 32))
    expected = fp8(192, 128).float()
    expected[128:] *= 100
    assert_same(decode(path, block_size=(128, 128)), {"a.weight": expected})


def test_a_deepseek_shard_needs_no_flag(tmp_path):
    grid, pairs = exponents(5, 2).view(torch.float8_e8m0fnu), raw(8, 32)
    tensors = {
        "a.weight": fp8(576, 256),
        "a.weight_scale_inv": scales(5, 2),
        "b.weight": fp8(576, 256),
        "b.scale": grid,
    }
    tensors |= {"c.weight": pairs.view(torch.int8), "c.scale": exponents(8, 2).view(torch.float8_e8m0fnu)}
    expected = {
        "a.weight": scaled(fp8(576, 256), scales(5, 2), 128, 128),
        "b.weight": scaled(fp8(576, 256), powers(grid), 128, 128),
        "c.weight": scaled(fp4_values(pairs), powers(exponents(8, 2)), 1, 32),
    }
    assert_same(decode(save(tmp_path, tensors)), expected)


def test_a_square_weight_needs_the_scale_axis(tmp_path):
    path = save(tmp_path, {"a.weight": fp8(8, 8), "a.weight_scale": scales(8)})
    with pytest.raises(InputError, match="--scale-axis"):
        decode(path)
    assert_same(decode(path, scale_axis="row"), {"a.weight": fp8(8, 8).float() * scales(8)[:, None]})
    assert_same(decode(path, scale_axis="column"), {"a.weight": fp8(8, 8).float() * scales(8)})


def test_fp8_with_no_scale_is_cast_only_when_asked(tmp_path):
    tensors = {
        "a.weight": fp8(4, 8),
        "a.bias": fp8(4),
        "conv.weight": fp8(4, 2, 3, 3),
        "norm.scale": fp8(8),
        "gain": fp8(),
    }
    path = save(tmp_path, tensors)
    with pytest.raises(InputError, match="--unscaled"):
        decode(path)
    assert_same(decode(path, unscaled=True), tensors)


@pytest.mark.parametrize(
    "tensors",
    [
        {"a.weight_scale": scales(4, 1)},
        {"a.weight": scales(4, 8), "a.weight_scale": scales(4, 1)},
        {"a.weight": fp8(4, 8), "a.weight_scale": scales(4, 1), "a.scale_weight": scales(4, 1)},
        {"a.weight": fp8(4, 8), "a.weight_scale": scales(4, 1), "a.weight_scale_2": scales()},
        {"a.weight": raw(4, 8), "a.weight_scale": scales(4, 1).to(E4M3)},
        {"a.weight": raw(4, 8), "a.weight_scale": scales(4, 1), "a.weight_zero_point": raw(4, 1)},
        {"a.weight": raw(4, 8).view(torch.int8)},
        {"a.weight": fp8(4, 8), "a.weight_scale": scales(9, 9)},
    ],
    ids=["no weight", "dense weight", "two scales", "spare global", "no global", "uint", "int8 alone", "no block"],
)
def test_a_part_that_is_missing_or_spare_is_an_error_yet_the_file_can_be_inspected(tensors, tmp_path):
    path = save(tmp_path, {**tensors, "b.weight": fp8(2, 2), "b.weight_scale": scales()})
    with pytest.raises(InputError, match=r"^a\."):
        decode(path, unscaled=True)
    assert "b.weight" in [row["name"] for row in qconvert.inspect(path)["tensors"]]


def test_fp8_nvfp4_under_both_names_and_dense_layers_are_resolved_one_by_one(tmp_path):
    pairs, grid = raw(8, 16), scales(8, 2).to(E4M3)
    tensors = {
        "ct.weight_packed": pairs,
        "ct.weight_scale": grid,
        "ct.weight_global_scale": torch.tensor([3584.0]),
        "mo.weight": pairs,
        "mo.weight_scale": grid,
        "mo.weight_scale_2": torch.tensor(1 / 3584),
        "fp8.weight": fp8(4, 8),
        "fp8.weight_scale": torch.tensor(2.0),
        "dense.weight": scales(4, 8).bfloat16(),
        "mask": raw(4, 4),
        "norm.scale": scales(4),
    }
    found = decode(save(tmp_path, tensors))
    for name in ("ct.weight", "mo.weight"):
        torch.testing.assert_close(found.pop(name), scaled(fp4_values(pairs), grid, 1, 16) / 3584, rtol=3e-7, atol=0)
    assert torch.equal(found.pop("mask"), raw(4, 4))
    expected = {"fp8.weight": fp8(4, 8).float() * 2, "dense.weight": tensors["dense.weight"], "norm.scale": scales(4)}
    assert_same({name: values.float() for name, values in found.items()}, expected)


def test_int8_takes_a_zero_point(tmp_path):
    codes, zeros = raw(4, 8).view(torch.int8), raw(4, 1).view(torch.int8)
    path = save(tmp_path, {"a.weight": codes, "a.weight_scale": scales(4, 1), "a.weight_zero_point": zeros})
    assert_same(decode(path), {"a.weight": (codes.float() - zeros.float()) * scales(4, 1)})


def test_an_input_scale_is_dropped_and_the_record_says_so(tmp_path):
    path = save(tmp_path, {"a.weight": fp8(4, 8), "a.weight_scale": scales(), "a.input_scale": scales()})
    record = qconvert.dequantize(path, output=tmp_path / "out", device="cpu")
    assert list(read(tmp_path / "out").weights) == ["a.weight"]
    assert any("input_scale" in note for note in record["notes"])


@pytest.mark.parametrize(
    ("scale", "hints"),
    [
        (scales(1, 96), {}),
        (scales(40, 1).bfloat16(), {"scale_divides": True}),
        (scales(4, 4), {"block_size": (10, 24)}),
        (None, {"unscaled": True}),
    ],
    ids=["per column", "dividing", "odd blocks", "no scale"],
)
def test_resharding_moves_scales_that_are_never_chosen(scale, hints, tmp_path):
    tensors = {f"{layer}.weight": fp8(40, 96) for layer in "abc"}
    tensors |= {f"{layer}.weight_scale": scale for layer in "abc" if scale is not None}
    source = save(tmp_path, tensors)
    output = quantize(source, tmp_path / "out", max_shard_size="9KB", **hints)
    assert len(list(output.glob("*.safetensors"))) == 3
    assert_same_bytes(output, source)
