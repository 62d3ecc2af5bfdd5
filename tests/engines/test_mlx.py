"""Our verdicts on mlx-lm, and our reading of its own outputs, held to mlx-lm itself."""

import json

import mlx.core as mx
import pytest
import torch
import transformers

import qconvert
from qconvert.engines.mlx.rules import VARIATIONS
from qconvert.layouts.mlx import config_keys as mlx_config
from qconvert.layouts.mlx import names as mlx_names
from qconvert.models.layer_table import rows_of
from qconvert.models.model import Model
from tests.checkpoints import codes_of, editing, editing_json, load
from tests.sweeps import sample, some
from tools.conformance import mlx_probe, mlx_variations, others
from tools.conformance.sources import Source

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 128}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
FAMILIES = [
    source
    for source in others.sources_of("mlx").values()
    if (kind := getattr(transformers, source.model_class, None))
    and mlx_names.mlx_model(kind.config_class.model_type)
    and kind.can_generate()
]


def mlx_verdict(record):
    return next(verdict["loads"] for verdict in record["loads"] if verdict["engine"] == "mlx")


@sample(4)
@pytest.mark.parametrize(
    ("family", "settings", "is_followed"),
    [
        ("Qwen3Moe", EXPERTS, True),
        ("Qwen3Moe", EXPERTS | {"rope_parameters": YARN}, False),
        ("Glm4", {"head_dim": 32, "rope_parameters": YARN}, False),
        ("Glm4", {"head_dim": 32, "tie_word_embeddings": True}, False),
        ("Llama", {"rope_parameters": YARN}, True),
        ("Llama", {"rope_parameters": YARN | {"attention_factor": 1.2079441541679836}}, True),
        ("Llama", {"rope_parameters": YARN | {"attention_factor": 1.8}}, False),
        ("Phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 16}, True),
    ],
)
def test_it_is_said_to_load_only_if_it_follows_the_config(tmp_path, family, settings, is_followed):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**json.loads(json.dumps(SIZES | settings)))
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    model.save_pretrained(tmp_path / "source")
    record = qconvert.quantize(tmp_path / "source", "int8-group32-affine", layout="mlx", output=tmp_path / "out")
    assert mlx_verdict(record) is is_followed

    tokens = mlx_variations.TOKENS
    wanted = model(torch.tensor(tokens)).logits.detach().flatten(0, 1).numpy()
    try:
        error = mlx_probe.output_error(wanted, mlx_probe.logits_of(tmp_path / "out", mx.array(tokens)))
    except ValueError:  # it misses a tensor
        error = 1
    assert (error < 0.1) == is_followed


def test_a_setting_that_was_never_tried_is_unknown(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    with editing_json(tmp_path / "config.json") as config:
        config["rope_parameters"]["rope_type"] = "new"
    assert mlx_verdict(qconvert.quantize(tmp_path, "int8-group32-affine", layout="mlx", dry_run=True)) is None


@pytest.mark.parametrize("source", some(FAMILIES, 1, "variations"), ids=lambda source: source.name)
def test_the_table_claims_no_variation_that_mlx_lm_does_not_follow(tmp_path, source):
    kind = getattr(transformers, source.model_class)
    found = mlx_variations.outcomes_for(source, tmp_path / "source")
    stored = json.loads(rows_of(VARIATIONS)[kind.config_class.model_type])
    assert found and [name for name, problem in found.items() if problem and not stored[name]] == []


def converted_by_mlx(source, parent, **keys):
    """The folders of a small model, with the config that mlx-lm needs, and of mlx-lm's conversion of it."""
    others.save_for_mlx(source, parent / "source")
    mlx_variations.with_live_routers(parent / "source")
    with editing_json(parent / "source/config.json") as config:
        config |= mlx_config.additions(Model(config, {})) | keys
    return parent / "source", mlx_probe.convert(parent / "source", parent / "theirs")


def assert_is_decoded(theirs, source, twin):
    assert codes_of(qconvert.verify(theirs)) == set()
    record = qconvert.dequantize(theirs, dtype="float32", output=twin)
    assert codes_of(record) == codes_of(qconvert.verify(twin, theirs)) == set()
    assert mlx_probe.distance(theirs, twin) < 0.03
    assert record["loads"][0]["engine"] == "transformers"
    assert record["loads"][0]["loads"] is False or load(twin).keys() == load(source).keys()


@pytest.mark.parametrize("source", some(FAMILIES, 2, "decoding"), ids=lambda source: source.name)
def test_what_mlx_lm_saves_passes_and_is_decoded(tmp_path, source):
    original, theirs = converted_by_mlx(source, tmp_path)
    assert_is_decoded(theirs, original, tmp_path / "twin")


@sample(1)
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Mamba2ForCausalLM", {"intermediate_size": 512}),  # it turns the convolutions
        ("Mistral4ForCausalLM", {"rope_theta": 1e4}),  # it splits a projection of attention
    ],
)
def test_so_is_what_it_saves_of_an_architecture_outside_the_table(tmp_path, name, keys):
    assert mlx_names.mlx_model(getattr(transformers, name).config_class.model_type) is None
    original, theirs = converted_by_mlx(Source(name), tmp_path, **keys)
    assert_is_decoded(theirs, original, tmp_path / "twin")


def test_so_is_gpt_oss_whose_experts_have_biases(tmp_path):
    source = tmp_path / "source"
    others.save_for_mlx(Source("GptOssForCausalLM"), source)
    with editing(source) as tensors:  # as mlx-lm takes them
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors.pop(name)
            last = "bias" if name.endswith("_bias") else "weight"
            stack = stack if last == "bias" else stack.mT
            halves = {"gate": stack[:, ::2], "up": stack[:, 1::2]} if "gate_up" in name else {"down": stack}
            tensors |= {f"{name.rpartition('.')[0]}.{key}_proj.{last}": half.clone() for key, half in halves.items()}
    assert_is_decoded(mlx_probe.convert(source, tmp_path / "theirs"), source, tmp_path / "twin")


def test_a_plain_architecture_outside_the_table_is_still_held_to_its_config(tmp_path):
    keys = {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "intermediate_size": 64, "first_k_dense_replace": 0}
    original, theirs = converted_by_mlx(Source("SolarOpenForCausalLM"), tmp_path, **keys)
    assert qconvert.verify(theirs, original)["passed"]
    with editing(theirs) as tensors:
        del tensors["model.norm.weight"]
    assert codes_of(qconvert.verify(theirs)) == {"missing-tensor"}
