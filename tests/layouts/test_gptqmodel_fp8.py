"""GPTQModel's FP8 export, whose scales divide."""

import pytest
import torch

import qconvert
from qconvert import InputError
from tests.layouts.files import FOREIGN, assert_same, decode, load, parts, quantize, read, save

NAME = "layers.0.proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight_scale_semantics": "direct"}, "weight_scale_semantics 'direct'"),
        ({"weight_scale_method": "column"}, "weight_scale_method 'column'"),
        ({"dynamic": {".*": {"weight_scale_semantics": "direct"}}}, "weight_scale_semantics 'direct'"),
        ({"weight_scale_method": "block"}, "weight_block_size is missing"),
        ({"weight_scale_method": "tensor"}, r"weight_scale_inv: its shape is \[96\]"),
    ],
)
def test_a_config_that_does_not_settle_the_scales_is_refused(change, cause, tmp_path):
    tensors, config = parts("gptqmodel-fp8-row")
    with pytest.raises(InputError, match=cause):
        decode(save(tmp_path, tensors, quantization=config | change))


def test_a_dynamic_override_gives_a_layer_its_own_scales_and_a_side_file_is_enough(tmp_path):
    override = {r".*\.proj": {"weight_scale_method": "block", "weight_block_size": [32, 64]}}
    config = parts("gptqmodel-fp8-row")[1] | {"dynamic": override}
    path = save(tmp_path, load(FOREIGN / "gptqmodel-fp8-block"), documents={"quantize_config.json": config})
    assert_same(decode(path), decode(FOREIGN / "gptqmodel-fp8-block", tmp_path))


def test_a_conv1d_layer_decodes_to_inputs_by_outputs(tmp_path):
    tensors, config = parts("gptqmodel-fp8-row")
    tensors = {name.replace("layers.0.proj", "h.0.mlp.c_proj"): tensor for name, tensor in tensors.items()}
    found = decode(save(tmp_path, tensors, quantization=config, config={"model_type": "gpt2"}))
    assert torch.equal(found["h.0.mlp.c_proj.weight"], decode(FOREIGN / "gptqmodel-fp8-row", tmp_path)[NAME].T)


@pytest.mark.parametrize(
    ("method", "layout"), [("tensor", "fp8"), ("row", "compressed-tensors"), ("row", "modelopt"), ("block", "fp8")]
)
def test_another_layout_gets_the_same_codes_and_scales_that_multiply(method, layout, tmp_path):
    source = FOREIGN / f"gptqmodel-fp8-{method}"
    output = quantize(source, tmp_path / "out", layout=layout)
    theirs, ours = load(source), load(output)
    assert read(output).layout == layout
    assert torch.equal(ours.pop(NAME).view(torch.uint8), theirs[NAME].view(torch.uint8))
    (scale,) = ours.values()
    assert torch.equal(scale.flatten(), 1 / theirs[f"{NAME}_scale_inv"].flatten())
    assert qconvert.verify(output, against=source, device="cpu")["passed"]


def test_another_scheme_is_rounded_from_the_decoded_values(tmp_path):
    source = FOREIGN / "gptqmodel-fp8-row"
    values, found = decode(source, tmp_path)[NAME], decode(quantize(source, tmp_path / "out", scheme="int8-row"))[NAME]
    assert (found - values).norm() < 0.02 * values.norm()
