"""A quick part of `tools/architectures.py`: real architectures, quantized and then run by transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qconvert
from tests.sweeps import sample
from tools.architectures import CORE, try_model
from tools.tiny_models import save_tiny

WORKING = {
    "llama": " ".join(CORE),
    "gemma2": "fp8-token",
    "gpt_neox": "nvfp4",
    "mixtral": "int4-group128 fp8-tensor fp8-block128",
    "deepseek_v3": "fp8-group128",
    "llama4_text": "nvfp4",
    "llava": "nvfp4",
    "qwen2_5_vl": "fp8-block128",
    "bert": "nvfp4",
    "nomic_bert": "fp8-token",
    "t5": "int8-row nvfp4",
    "whisper": "fp8-group128",
    "mamba": "nvfp4",
}
ANNOUNCED = {
    "qwen3_moe": "nvfp4",
    "gpt_oss": "fp8-token",
    "nomic_bert": "nvfp4",
    "dinov2": "fp8-token",
    "gpt2": "int8-row",
    "granitemoe": "fp8-token",
}


@sample(model_type=["mixtral", "llava", "bert", "t5", "mamba"])
@pytest.mark.parametrize("model_type", WORKING)
def test_it_loads_and_gives_the_right_logits_with_most_of_it_quantized(model_type):
    for outcome in try_model(model_type, WORKING[model_type].split()):
        assert (outcome.verdict, outcome.problem) == (True, "")
        assert 0 < outcome.error < outcome.limit
        assert outcome.share > 0.8


@sample(3)
@pytest.mark.parametrize("model_type", ANNOUNCED)
def test_what_does_not_load_is_announced_and_is_right_when_dense(model_type):
    (outcome,) = try_model(model_type, [ANNOUNCED[model_type]])
    assert outcome.verdict is False
    assert outcome.problem
    assert 0 < outcome.error < outcome.limit


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_vl_moe"])
def test_experts_that_were_split_compute_what_transformers_stacks_do(model_type, tmp_path):
    """A round trip would hide a mistake in the axis or in the order of gate and up, so this multiplies."""
    source = save_tiny(model_type, tmp_path / "source", torch.float32)
    qconvert.quantize(source, "fp8-token", output=tmp_path / "out", device="cpu")
    stored = load_file(tmp_path / "out/model.safetensors")
    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0]).from_pretrained(source, experts_implementation="eager")
    name, experts = next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))

    def project(leaf, inputs):
        return inputs @ (stored[f"{name}.2.{leaf}.weight"].float() * stored[f"{name}.2.{leaf}.weight_scale"]).T

    inputs = torch.randn(5, 256)
    gate, up = project("gate_proj", inputs), project("up_proj", inputs)
    if model_type == "gpt_oss":
        inner = experts._apply_gate(torch.stack((gate, up), -1).flatten(-2))
    else:
        inner = torch.nn.functional.silu(gate) * up
    expected = experts(inputs, torch.full((5, 1), 2), torch.ones(5, 1))
    assert (project("down_proj", inner) - expected).norm() < 0.1 * expected.norm()
