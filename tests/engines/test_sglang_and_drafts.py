"""Verdicts for SGLang and for draft models, and the configs written for them. The outcomes are the engines' own."""

import json

import pytest
from safetensors.torch import load_file, save_file

import qconvert
from qconvert import InputError
from qconvert.engines.serving.renames import renamed
from tests.checkpoints import editing_json
from tools.conformance.headers import read_outlines, write_hollow
from tools.conformance.sources import save_random

OUTLINES = read_outlines()
BOTH = ["vllm", "sglang"]
DEEPSEEK = "DeepseekV3ForCausalLM+draft"


@pytest.fixture
def convert(tmp_path):
    """Quantizes random weights in a source's shapes, and gives the output's folder."""

    def run(source, scheme, **options):
        if not (tmp_path / "source").exists():
            save_random(OUTLINES[source], tmp_path / "source")
        assert qconvert.quantize(tmp_path / "source", scheme, output=tmp_path / "out", **options)["passed"]
        return tmp_path / "out"

    return run


def verdicts(record):
    return {entry["engine"]: entry for entry in record["loads"]}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_the_summary_and_the_card_speak_of_sglang(convert, cli):
    output = convert("LlamaForCausalLM", "fp8-token", target="sglang", card="org/model")
    assert "python -m sglang.launch_server --model-path" in (output / "README.md").read_text()
    _, printed, _ = cli("verify", output)
    assert "SGLang 1.0" in printed


@pytest.mark.parametrize(("scheme", "layout"), [("fp8-block128", "fp8"), ("nvfp4", "modelopt")])
def test_two_targets_get_the_layout_that_both_load(plan, scheme, layout):
    alone = plan("DeepseekV3ForCausalLM", scheme, layout="compressed-tensors", target="vllm")
    assert verdicts(alone)["sglang"]["loads"] is False
    assert plan("DeepseekV3ForCausalLM", scheme, target=BOTH)["summary"]["layout"] == layout


def test_where_no_layout_suits_both_the_error_says_why(plan):
    with pytest.raises(InputError, match=r"sglang is not met.*int8-row experts.*No layout holds.*vllm and sglang"):
        plan("Qwen3MoeForCausalLM", "int8-row", activations="dynamic", transform="none", target=BOTH)


@pytest.mark.parametrize(
    ("engine", "source", "scheme", "options", "reason"),
    [
        ("sglang", "LlamaForCausalLM+ragged", "int4-group64", {}, "no tile for the sides"),
        ("sglang", "LlamaForCausalLM+narrow", "int8-row", {}, "no tile for the sides"),
        ("sglang", "Qwen3MoeForCausalLM+narrow", "nvfp4", {}, "no tile for the sides"),
        ("sglang", "Qwen3MoeForCausalLM", "int4-group128", {"set": {"*.o_proj": "fp8-token"}}, "packed integers"),
        ("vllm", "FalconH1ForCausalLM+narrow", "nvfp4", {"tensor_parallel": 2}, "share one Mamba group"),
        ("vllm", "BailingMoeV3ForCausalLM+draft", "int4-group128-asym", {}, "words of zero points"),
    ],
)
def test_what_a_kernel_refuses_is_not_said_to_load(plan, engine, source, scheme, options, reason):
    verdict = verdicts(plan(source, scheme, layout="compressed-tensors", **options))[engine]
    assert verdict["loads"] is False
    assert reason in verdict["reason"]


def test_experts_that_a_models_own_config_class_quantizes_are_known_to_load(plan):
    assert verdicts(plan("DeepseekV4ForCausalLM", "fp8-block128", layout="fp8"))["vllm"]["loads"]


@pytest.mark.parametrize(
    ("source", "head"),
    [("Mistral3ForConditionalGeneration", "language_model.lm_head"), ("NemotronForDecision", "diffusion_head")],
)
def test_a_quantized_head_is_not_skipped_under_a_loaders_name_for_it(convert, source, head):
    output = convert(source, "fp8-token", set={head: "fp8-token"})
    assert "lm_head" not in quantization_of(output)["ignore"]


def test_a_name_for_sglang_that_would_skip_other_layers_is_left_out(convert):
    """It looks Kimi Linear's shared experts up by their last names alone."""
    output = convert("KimiLinearForCausalLM", "fp8-block128", layout="fp8", skip=["model.layers.2"])
    assert "down_proj" not in quantization_of(output)["ignored_layers"]
    assert verdicts(qconvert.verify(output))["sglang"]["loads"] is False


def test_a_name_for_sglang_that_would_give_experts_another_scheme_is_left_out(convert):
    """It looks GLM's shared experts up as routed ones."""
    output = convert("Glm4MoeLiteForCausalLM", "fp8-token", set={"*.up_proj": "int8-group128"})
    assert qconvert.verify(output)["passed"]


def test_a_kept_draft_layer_is_listed_under_each_engines_name(convert):
    output = convert(DEEPSEEK, "fp8-token", target=BOTH)
    found = verdicts(qconvert.verify(output))
    assert all(found[engine]["reason"].endswith("with its draft model.") for engine in BOTH)
    with editing_json(output / "config.json") as config:
        ignored = config["quantization_config"]["ignore"]
        config["quantization_config"]["ignore"] = [
            entry for entry in ignored if "layers.2" in entry or "head" in entry or "gate" in entry
        ]
    found = verdicts(qconvert.verify(output))
    assert found["sglang"]["loads"] is False and "draft model looks" in found["sglang"]["reason"]
    assert "model.decoder." in found["sglang"]["reason"]


def test_a_draft_layer_that_the_config_forgets_is_no_silent_loss(convert):
    output = convert("MiMoForCausalLM+draft", "fp8-block128", layout="fp8")
    assert "model.layers.2.self_attn.qkv_proj" in quantization_of(output)["ignored_layers"]
    with editing_json(output / "config.json") as config:
        section = config["quantization_config"]
        section["ignored_layers"] = [entry for entry in section["ignored_layers"] if "layers.2." not in entry]
    record = qconvert.verify(output, target="vllm")
    assert not record["passed"] and "draft model looks" in verdicts(record)["vllm"]["reason"]


def test_draft_layers_in_a_file_of_their_own_are_listed_alike(convert, tmp_path):
    source = tmp_path / "source"
    expected = quantization_of(convert("Qwen3_5ForCausalLM+draft", "fp8-token"))
    tensors = load_file(source / "model.safetensors")
    draft = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    save_file(draft, source / "mtp.safetensors", {"format": "pt"})
    output = convert("", "fp8-token", overwrite=True, target=BOTH)
    assert set(quantization_of(output)["ignore"]) == set(expected["ignore"])


def test_one_kept_latent_projection_does_not_exclude_all_the_others_in_sglang(convert):
    excluded = quantization_of(convert(DEEPSEEK, "nvfp4", layout="modelopt", target=BOTH))["ignore"]
    assert "model.layers.2.self_attn.q_b_proj*" in excluded
    assert not any(entry.endswith("q_b_proj") for entry in excluded)


def test_a_draft_layer_that_the_engine_never_quantizes_is_refused(plan):
    with pytest.raises(InputError, match=r"draft model builds model.layers.2.eh_proj unquantized"):
        plan(DEEPSEEK, "fp8-token", set={"model.layers.2": "fp8-token"}, target="vllm")


def test_an_untried_draft_model_is_called_unknown(tmp_path):
    outline = OUTLINES["LlamaForCausalLM"]
    tensors = outline["tensors"] | {"mtp.layers.0.mlp.up_proj.weight": ["BF16", [512, 256]]}
    source = write_hollow(outline | {"tensors": tensors}, tmp_path / "source")
    verdict = verdicts(qconvert.quantize(source, "fp8-token", dry_run=True))["vllm"]
    assert verdict["loads"] and "draft model does is unknown" in verdict["reason"]


def test_an_eagle_heads_kept_layer_is_listed_for_a_target_of_any_depth(convert):
    output = convert("LlamaForCausalLMEagle3", "fp8-token", skip=["midlayer.mlp.down_proj"], target="vllm")
    assert any(entry.startswith("re:") and r"\d+" in entry for entry in quantization_of(output)["ignore"])


def test_a_shared_expert_in_another_scheme_is_unknown_at_the_size_where_sglang_fuses_it(tmp_path):
    outline = OUTLINES["DeepseekV3ForCausalLM"]
    tensors = dict(outline["tensors"])
    for name, entry in outline["tensors"].items():
        for expert in range(256) if ".experts.0." in name else ():
            tensors[name.replace(".experts.0.", f".experts.{expert}.")] = entry
        if ".mlp.gate." in name:
            tensors[name] = [entry[0], [256, *entry[1][1:]]]
    source = write_hollow({"config": outline["config"] | {"n_routed_experts": 256}, "tensors": tensors}, tmp_path / "m")
    options = {"layout": "fp8", "dry_run": True}
    assert verdicts(qconvert.quantize(source, "fp8-block128", **options))["sglang"]["loads"]
    mixed = qconvert.quantize(source, "fp8-block128", skip=["*.shared_experts"], **options)
    assert verdicts(mixed)["sglang"]["loads"] is None


def test_of_sglangs_renamings_only_the_longest_that_fits_applies():
    rules = [("longest prefix", json.dumps({"model.": "a.", "model.visual.": "b.", "a.": "c.", "x.": None}), "")]
    assert [renamed(rules, name) for name in ("model.visual.fc", "model.fc", "x.fc")] == ["b.fc", "a.fc", ""]
