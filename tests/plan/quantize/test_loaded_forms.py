"""Stacks of experts and Conv1D layers, in the forms that engines load: each is verified, and comes back as it was."""

import json

import pytest
import torch

import qconvert
from tests.checkpoints import editing, editing_json, load
from tests.sweeps import sample
from tools.tiny_models import save_tiny

C_FC = "transformer.h.0.mlp.c_fc"


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Gives a model type's tiny checkpoint, which is saved at its first use."""
    root = tmp_path_factory.mktemp("sources")

    def source(model_type):
        folder = root / model_type
        return folder if folder.exists() else save_tiny(model_type, folder)

    return source


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


@sample(8)
@pytest.mark.parametrize(
    ("model_type", "scheme", "options"),
    [
        ("granitemoe", "fp8-token", {"target": "vllm"}),
        ("granitemoe", "int4-group128", {"target": "vllm"}),
        ("granitemoe", "nvfp4", {"target": "vllm"}),
        ("granitemoe", "fp8-token", {"target": "transformers"}),
        ("jetmoe", "fp8-token", {}),
        ("jetmoe", "int4-group128", {}),
        ("jetmoe", "fp8-block128", {"layout": "fp8"}),
        ("aria_text", "int4-group128", {"target": "vllm"}),
        ("dbrx", "fp8-token", {}),
        ("dbrx", "int8-row", {}),
        ("dbrx", "int8-group32-affine", {"target": "mlx"}),
        ("granitemoe", "int4-group64", {"target": "mlx"}),
        ("gpt2", "fp8-token", {"target": "vllm"}),
        ("gpt2", "nvfp4", {"target": "vllm"}),
        ("gpt2", "int4-group128", {"target": "vllm"}),
        ("gpt2", "int8-row", {"target": "transformers"}),
        ("gpt2", "fp8-block128", {"target": "transformers"}),
    ],
)
def test_it_is_quantized_verified_and_dequantized_to_the_sources_tensors(
    source_of, tmp_path, model_type, scheme, options
):
    source = source_of(model_type)
    output = tmp_path / "out"
    assert qconvert.quantize(source, scheme, output=output, device="cpu", min_quantized=0.7, **options)["passed"]
    assert qconvert.verify(output, source, device="cpu")["passed"]
    assert qconvert.dequantize(output, output=tmp_path / "back", device="cpu")["passed"]
    original = load(source)
    restored = load(tmp_path / "back")
    assert {name: each.shape for name, each in restored.items()} == {n: each.shape for n, each in original.items()}
    worst = max(relative_error(restored[name], each) for name, each in original.items() if each.ndim > 1)
    assert 0 < worst < (0.13 if "4" in scheme.partition("-")[0] else 0.04)


def test_granites_gate_is_the_first_half_of_its_input_stack(source_of, tmp_path):
    """A round trip would hide a mistake in the order."""
    qconvert.quantize(source_of("granitemoe"), "fp8-token", output=tmp_path / "out", device="cpu")
    block = "model.layers.1.block_sparse_moe"
    stored = load(tmp_path / "out")
    gate, up = load(source_of("granitemoe"))[f"{block}.input_linear.weight"][2].chunk(2)
    for projection, expected in (("gate_proj", gate), ("up_proj", up)):
        name = f"{block}.experts.2.{projection}.weight"
        assert relative_error(stored[name].float() * stored[f"{name}_scale"], expected) < 0.04


@pytest.mark.parametrize(("target", "scale_shape"), [("vllm", (-1, 1)), ("transformers", (1, -1))])
def test_a_conv1d_layer_has_a_scale_for_each_output(source_of, tmp_path, target, scale_shape):
    qconvert.quantize(source_of("gpt2"), "fp8-token", output=tmp_path / "out", device="cpu", target=target)
    weight = load(source_of("gpt2"))[f"{C_FC}.weight"]
    stored = load(tmp_path / "out")
    assert stored[f"{C_FC}.weight"].shape == weight.shape
    expected = (weight.float().abs().amax(0) / 448).bfloat16().reshape(scale_shape)
    assert torch.equal(stored[f"{C_FC}.weight_scale"], expected)


def test_a_conv1d_form_that_does_not_exist_is_named(source_of, tmp_path):
    qconvert.quantize(source_of("gpt2"), "fp8-token", output=tmp_path / "out", device="cpu")
    with editing_json(tmp_path / "out/config.json") as config:
        config["quantization_config"]["conv1d_transposed"] = "some"
    with pytest.raises(qconvert.InputError, match="conv1d_transposed is 'some'"):
        qconvert.dequantize(tmp_path / "out", output=tmp_path / "back", device="cpu")


def test_a_stack_whose_scales_lack_an_expert_fails_the_gate(source_of, tmp_path):
    qconvert.quantize(source_of("jetmoe"), "fp8-token", output=tmp_path / "out", device="cpu")
    name = "model.layers.0.mlp.input_linear.weight_scale"
    with editing(tmp_path / "out") as tensors:
        tensors[name] = tensors[name][1:].clone()
    record = qconvert.verify(tmp_path / "out", device="cpu")
    assert not record["passed"]
    assert name in json.dumps(record["findings"])
