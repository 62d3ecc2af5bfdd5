"""Checkpoints that transformers saves pass, and fail once any tensor is gone."""

import json
from functools import cache
from random import Random

import pytest
import torch
import transformers

import qconvert
from qconvert.checks.headers.completeness import check_completeness
from qconvert.models.census import architectures
from qconvert.models.expected import expected_of
from qconvert.models.model import Model
from tests.checkpoints import codes_of, editing, editing_json
from tests.sweeps import sample
from tools.conformance.headers import read_outlines
from tools.tables.expected import samples
from tools.tiny_models import save_tiny, tiny_config

TYPES = """llama mistral mixtral qwen2 qwen2_moe qwen3_moe qwen3_next gemma2 gemma3 phi3 deepseek_v3 glm4_moe gpt_oss
olmoe llama4_text gpt2 gpt_neox opt bloom falcon t5 bart whisper bert vit llava""".split()  # noqa: SIM905


@cache
def saved(model_type):
    return samples.saved(samples.build(model_type, json.loads(tiny_config(model_type).to_json_string(False))))


def found(config, shapes):
    checked = check_completeness(Model(config, shapes), True)
    assert checked.ran, checked.note
    return [finding.code for finding in checked.findings]


def without(shapes, part):
    return {name: shape for name, shape in shapes.items() if part not in name}


@sample(10)
@pytest.mark.parametrize("model_type", TYPES)
def test_every_tensor_is_missed(model_type):
    config, shapes = saved(model_type)
    assert not found(config, shapes)
    names = [name for name in shapes if "pooler" not in name]
    for name in Random(0).sample(names, min(len(names), 25)):
        assert "missing-tensor" in found(config, {key: shapes[key] for key in shapes if key != name}), name


@sample(8)
@pytest.mark.parametrize("model_type", [*TYPES, "jamba", "nemotron_h"])
def test_models_of_other_sizes_and_flags_pass(model_type):
    random, settings = Random(1), next(samples.defaults(model_type))
    models = list(filter(None, (samples.near(model_type, settings, random, share) for share in (0, 0.5))))
    assert models and not any(found(*samples.saved(model)) for model in models)


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_keys_and_values_pass(model_type):
    settings = {"num_hidden_layers": 20, "num_kv_shared_layers": 8, "use_double_wide_mlp": True}
    config, shapes = samples.saved(samples.build(model_type, settings))
    assert not found(config, shapes) and found(config, without(shapes, "layers.15.input_layernorm"))


def test_every_source_that_the_engines_tried_passes():
    """Some have the names of their makers' own releases."""
    for name, outline in read_outlines().items():
        shapes = {tensor: tuple(shape) for tensor, (_, shape) in outline["tensors"].items()}
        assert not check_completeness(Model(outline["config"], shapes), True).findings, name


def test_nearly_every_architecture_has_an_entry():
    names = Random(0).sample(sorted(architectures()), 40)
    assert sum(expected_of(name) is not None for name in names) >= 38


@pytest.mark.parametrize("key", ["vocab_size", "intermediate_size", "num_key_value_heads", "num_local_experts"])
def test_a_size_that_the_tensors_do_not_have(key):
    config, shapes = saved("mixtral")
    assert found(config | {key: config[key] * 2}, shapes)


def test_sound_checkpoints_that_lack_or_add_something():
    config, shapes = saved("deepseek_v3")
    base = {name.removeprefix("model."): shape for name, shape in without(shapes, "lm_head").items()}
    assert not found(config | {"architectures": ["DeepseekV3Model"]}, base) and not found(config, base)
    assert not found(config | {"tie_word_embeddings": True}, without(shapes, "lm_head"))
    draft = f"model.layers.{config['num_hidden_layers']}"
    assert not found(config, shapes | {f"{draft}.eh_proj.weight": (8, 16), f"{draft}.enorm.weight": (8,)})
    config, shapes = saved("bert")
    older = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in shapes.items()}
    assert not found(config, older | {"bert.embeddings.position_ids": (1, 512)})


def test_a_classifier_needs_no_language_head(tmp_path):
    transformers.LlamaForSequenceClassification(tiny_config("llama")).to(torch.bfloat16).save_pretrained(tmp_path)
    assert qconvert.verify(tmp_path)["passed"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "unheard_of"}, "are unknown"),
        ({"model_type": "llama"}, "does not state"),
        ({"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}}, "its own code"),
    ],
)
def test_it_says_what_it_cannot_check(config, words):
    checked = check_completeness(Model(config, without(saved("llama")[1], "norm")), True)
    assert not checked.ran and words in checked.note and not checked.findings


def test_quantize_refuses_a_source_with_a_gap_unless_it_is_a_lone_file(tmp_path):
    with editing(source := save_tiny("qwen2_moe", tmp_path / "source")) as tensors:
        del tensors["model.layers.1.mlp.gate.weight"]
    record = qconvert.quantize(source, "fp8-token", output=tmp_path / "out")
    assert codes_of(record) == codes_of(qconvert.verify(source)) == {"missing-tensor"}
    assert not (tmp_path / "out").exists()
    assert qconvert.quantize(source / "model.safetensors", "fp8-token", output=tmp_path / "one.safetensors")["passed"]


def test_a_config_that_claims_endless_layers_gets_a_few_findings(tmp_path):
    with editing_json(save_tiny("llama", tmp_path) / "config.json") as config:
        config["num_hidden_layers"] = 10**12
    assert 0 < len(qconvert.verify(tmp_path)["findings"]) < 20
