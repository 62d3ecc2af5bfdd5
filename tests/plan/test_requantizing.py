"""From one quantized form to another: no value is rounded again where the new form can hold it."""

import pytest
import torch

import qconvert
from tests.checkpoints import load, normal, one_weight
from tests.layouts.files import FOREIGN
from tests.sweeps import sample


def values_of(path):
    decoded = path.with_name(f"decoded-{path.name}")
    qconvert.dequantize(path, dtype="float32", output=decoded)
    return load(decoded)


def assert_same_values(first, second):
    before, after = values_of(first), values_of(second)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)


@sample(7)
@pytest.mark.parametrize(
    ("first", "second", "layout"),
    [
        ("mxfp4", "nvfp4", None),
        ("mxfp4", "nvfp4", "modelopt"),
        ("mxfp4", "mxfp8", None),
        ("mxfp4", "fp8-block128", None),
        ("mxfp4", "fp8-token", None),
        ("fp8-tensor", "fp8-token", None),
        ("fp8-tensor", "fp8-block128", "fp8"),
        ("fp8-block128", "fp8-group128", None),
        ("int8-row", "int8-group128", None),
        ("int8-row", "int8-row-asym", None),
        ("int4-group128", "int4-group32", None),
        ("int4-group64-asym", "int4-group32-asym", None),
        ("int4-group128", "int4-group64-asym", None),
    ],
)
def test_a_scheme_that_can_hold_every_value_keeps_them_all(model, tmp_path, first, second, layout):
    qconvert.quantize(model, first, output=tmp_path / "first")
    record = qconvert.quantize(tmp_path / "first", second, layout=layout, output=tmp_path / "second")
    assert record["passed"] and record["summary"]["relative_error"] == 0
    assert {row["scheme"] for row in record["tensors"]} == {"dense", second}
    assert_same_values(tmp_path / "first", tmp_path / "second")
    assert qconvert.verify(tmp_path / "second", against=tmp_path / "first")["passed"]
    assert qconvert.verify(tmp_path / "second", against=model)["passed"]


@pytest.mark.parametrize("seed", range(4))
def test_mxfp4_to_nvfp4_is_exact_over_a_wide_range_of_blocks(tmp_path, seed):
    powers = torch.randint(-7, 7, (64, 8), generator=torch.Generator().manual_seed(seed))
    values = normal(64, 256, seed=seed) * (2.0 ** (powers + 9 * seed - 20)).repeat_interleave(32, 1).bfloat16()
    values[3, :48] = 0
    first, second = tmp_path / "mx.safetensors", tmp_path / "nv.safetensors"
    qconvert.quantize(one_weight(tmp_path, values), "mxfp4", output=first)
    qconvert.quantize(first, "nvfp4", output=second)
    assert_same_values(first, second)


def test_blocks_are_repeated_across_tiles_and_at_ragged_edges(tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.backends.base.Backend.tile_values", 50 * 320)
    first, second = tmp_path / "blocks.safetensors", tmp_path / "groups.safetensors"
    qconvert.quantize(one_weight(tmp_path, normal(300, 320)), "fp8-block128", output=first)
    qconvert.quantize(first, "fp8-group128", output=second)
    assert_same_values(first, second)


def test_a_narrower_scale_dtype_is_refused_where_it_would_round_the_weights_again(tmp_path):
    source, output = FOREIGN / "auto-round-gptqmodel", tmp_path / "out"
    with pytest.raises(qconvert.InputError, match="rounded a second time"):
        qconvert.quantize(source, scale_dtype="bfloat16", output=output)
    assert not output.exists()
    assert qconvert.quantize(source, layout="compressed-tensors", output=output)["summary"]["relative_error"] == 0
    again = qconvert.quantize(source, scale_dtype="bfloat16", scale_rule="search", output=output, overwrite=True)
    assert again["summary"]["relative_error"] > 0
