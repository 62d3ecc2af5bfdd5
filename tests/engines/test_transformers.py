"""Verdicts for transformers, each beside what transformers then does."""

import json

import pytest
import torch
import transformers

import qconvert
from tests.checkpoints import codes_of, editing_json
from tests.sweeps import sample
from tools.architectures import try_model
from tools.tiny_models import save_tiny

CT = "compressed-tensors"


@sample(10)
@pytest.mark.parametrize(
    ("model_type", "scheme", "options", "loads"),
    [
        ("llama", "fp8-e5m2-token", {}, True),
        ("llama", "int4-group32-asym", {}, True),
        ("llama", "mxfp8", {}, True),
        ("llama", "fp8-tensor", {"layout": "fp8"}, True),
        ("llama", "fp8-token", {"layout": "modelopt"}, False),
        ("llama", "nvfp4", {"set": {"*down_proj": "fp8-e5m2-token"}}, False),
        ("llama", "nvfp4", {"set": {"*down_proj": "fp8-token", "lm_head": "int8-row"}}, True),
        ("qwen3_moe", "mxfp4", {}, True),
        ("qwen3_moe", "fp8-token", {"set": {"*experts*": "int4-group32"}}, True),
        ("qwen3_moe", "int4-group32", {"set": {"*experts*": "fp8-token"}}, True),
        ("qwen3_moe", "fp8-block128", {"layout": CT}, False),
        ("qwen3_moe", "int8-row", {}, True),
        ("qwen3_moe", "int8-row", {"activations": "dynamic", "transform": "none"}, False),
        ("granitemoe", "fp8-token", {"target": "transformers"}, True),
        ("jetmoe", "int4-group128", {"target": "transformers"}, True),
        ("dbrx", "fp8-token", {"skip": ["*.experts"]}, True),
        ("gpt2", "fp8-token", {"target": "transformers"}, True),
        ("gpt2", "int8-row", {"target": "transformers"}, True),
        ("vit", "nvfp4", {"set": {"*.layer.0": "fp8-token"}}, True),
        ("qwen3_moe", "int4-group32-asym", {}, False),
        ("qwen3_moe", "int4-group32", {"skip": ["*experts*"]}, False),
        ("qwen3_moe", "fp8-token", {"skip": ["*experts*"]}, True),
        ("llama4_text", "fp8-token", {"skip": ["*experts*"]}, True),
        ("gpt_oss", "nvfp4", {"skip": ["*experts*"]}, True),
        ("llava", "nvfp4", {"set": {"*down_proj": "fp8-token"}}, True),
        ("t5", "nvfp4", {"set": {"*.wo": "fp8-token"}}, False),
    ],
)
def test_transformers_does_what_the_table_says(model_type, scheme, options, loads):
    (outcome,) = try_model(model_type, [scheme], **options)
    assert (outcome.verdict, not outcome.problem) == (loads, loads), outcome.problem
    assert outcome.layout != "refused"


@pytest.mark.parametrize(("dtype", "scheme"), [(torch.float32, "nvfp4"), (torch.float16, "mxfp8")])
def test_a_model_that_is_not_bf16_runs_in_the_schemes_that_decode_to_bf16(dtype, scheme, tmp_path):
    (outcome,) = try_model(str(save_tiny("llama", tmp_path, dtype)), [scheme])
    assert (outcome.verdict, outcome.problem) == (True, "")


def test_a_target_that_is_not_met_is_refused_before_anything_is_written(tmp_path):
    source = save_tiny("llama", tmp_path / "source")
    with pytest.raises(qconvert.InputError, match="fp8-block128"):
        qconvert.quantize(source, "fp8-group128", output=tmp_path / "out", target=["vllm"])
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_block_fp8_experts_get_the_layout_that_both_engines_load(tmp_path):
    source = save_tiny("qwen3_moe", tmp_path / "source")
    record = qconvert.quantize(source, "fp8-block128", output=tmp_path / "out", device="cpu")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    assert [entry["loads"] for entry in record["loads"][:3]] == [True, True, False]


def test_a_lone_shard_gets_its_models_layout_but_loads_in_no_engine(tmp_path):
    file = save_tiny("qwen3_moe", tmp_path / "source") / "model.safetensors"
    record = qconvert.quantize(file, "fp8-block128", dry_run=True)
    assert record["summary"]["layout"] == "fp8"
    for entry in record["loads"][:2] + qconvert.verify(file, device="cpu")["loads"][:2]:
        assert entry["loads"] is False and "whole model folder" in entry["reason"]


@pytest.mark.parametrize(("spelling", "loads"), [("vision_tower", False), ("model.vision_tower", True)])
def test_an_ignore_list_is_judged_in_the_names_that_transformers_uses(spelling, loads, tmp_path):
    output = tmp_path / "out"
    qconvert.quantize(save_tiny("mistral3", tmp_path / "source"), "fp8-token", output=output, device="cpu")
    with editing_json(output / "config.json") as config:
        del config["quantization_config"]["dequantize"]
        heads = ["lm_head", "re:.*multi_modal_projector"]
        config["quantization_config"]["ignore"] = [*heads, rf"re:{spelling}\."]
    _, found = transformers.Mistral3ForConditionalGeneration.from_pretrained(output, output_loading_info=True)
    assert (not found["missing_keys"]) == loads
    assert codes_of(qconvert.verify(output, target="transformers", device="cpu")) == (set() if loads else {"target"})


def test_an_architecture_that_it_lacks_is_unknown(model):
    with editing_json(model / "config.json") as config:
        config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    record = qconvert.quantize(model, "fp8-token", dry_run=True)
    assert [entry["loads"] for entry in record["loads"][:3]] == [None, None, False]


def test_the_verdict_on_a_copied_config_is_the_one_that_verify_gives(tmp_path):
    template = qconvert.quantize(save_tiny("llama", tmp_path / "bf16"), "nvfp4", output=tmp_path / "like", device="cpu")
    source = save_tiny("llama", tmp_path / "fp16", torch.float16)
    record = qconvert.quantize(source, like=tmp_path / "like", output=tmp_path / "out", device="cpu")
    assert record["loads"] == qconvert.verify(tmp_path / "out", device="cpu")["loads"]
    assert [each["loads"][0]["loads"] for each in (template, record)] == [True, False]
