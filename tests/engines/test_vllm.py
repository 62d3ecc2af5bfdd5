"""Verdicts for vLLM, and the configs written for it. The names and outcomes here are those that vLLM itself gave."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.engines import ENGINES
from qconvert.engines.fused_sets import scheme_set
from qconvert.engines.serving.renames import renamed
from qconvert.layouts.registry import READERS
from qconvert.models.model import Model
from tests.checkpoints import codes_of, editing, editing_json, load, normal
from tools.conformance.headers import file_names, read_outlines, write_hollow

LAYERS = ENGINES["vllm"].known.layers
OUTLINES = read_outlines()
MOE, KIMI = "Qwen3MoeForCausalLM", "KimiK3ForConditionalGeneration"


@pytest.fixture
def convert(tmp_path):
    """Quantizes random weights in a source's shapes, and gives the output's folder and config."""

    def run(source, scheme, **options):
        outline, folder = OUTLINES[source], tmp_path / "source"
        (weights, config), tensors = file_names(outline["config"]), outline["tensors"].items()
        folder.mkdir()
        save_file({name: normal(*shape, seed=n) for n, (name, (_, shape)) in enumerate(tensors)}, folder / weights)
        (folder / config).write_text(json.dumps(outline["config"]))
        assert qconvert.quantize(folder, scheme, output=tmp_path / "out", device="cpu", **options)["passed"]
        return tmp_path / "out", json.loads((tmp_path / "out" / config).read_text())

    return run


def vllm(record):
    return next(entry for entry in record["loads"] if entry["engine"] == "vllm")


@pytest.mark.parametrize(
    ("source", "scheme", "options", "fix"),
    [
        ("LlamaForCausalLM", "fp8-group128", {}, "fp8-block128"),
        ("LlamaForCausalLM", "fp8-e5m2-token", {}, "fp8-token"),
        ("LlamaForCausalLM", "fp8-tensor", {"layout": "fp8"}, "--layout compressed-tensors"),
        ("LlamaForCausalLM", "mxfp8", {"layout": "fp8"}, "--layout compressed-tensors"),
        ("LlamaForCausalLM+ragged", "fp8-block128", {}, "fp8-token"),
        ("LlamaForCausalLM+narrow", "fp8-block128", {}, "gate_proj"),
        ("Phi3ForCausalLM+narrow", "fp8-block128", {}, "fp8-token"),
        ("FalconForCausalLM+narrow", "fp8-block128", {}, "query_key_value"),
        (MOE, "fp8-token", {"activations": "none"}, "--activations dynamic"),
        ("LlamaForCausalLM+wide", "fp8-block128", {"tensor_parallel": 4}, "4 ways"),
        ("LlamaForCausalLM", "int4-group128", {"tensor_parallel": 4}, "o_proj"),
        ("LlamaForCausalLM", "fp8-token", {"tensor_parallel": 3}, "3 ways"),
        ("BloomForCausalLM", "nvfp4", {}, "this architecture"),
        ("JambaForCausalLM", "fp8-token", {}, "no longer"),
        ("params.json", "fp8-token", {}, "wq"),
    ],
)
def test_what_it_cannot_load_comes_with_the_reason(plan, source, scheme, options, fix):
    verdict = vllm(plan(source, scheme, **options))
    assert verdict["loads"] is False
    assert fix in verdict["reason"]


def test_gpu_generations_are_named_where_they_differ(plan):
    verdict = vllm(plan(MOE, "int8-row", activations="none"))
    assert (verdict["loads"], verdict["gpus"]) == (False, {"SM80": True, "SM90": False, "SM100": True})
    assert "on SM90" in verdict["reason"] and "loads on SM80 and SM100" in verdict["reason"]
    assert "gpus" not in vllm(plan(MOE, "fp8-token"))


@pytest.mark.parametrize(
    ("source", "scheme"), [(MOE, "mxfp8"), ("GraniteMoeForCausalLM", "fp8-token"), ("GPT2LMHeadModel", "int8-row")]
)
def test_where_no_file_suits_both_engines_the_default_suits_vllm(plan, source, scheme):
    assert [entry["loads"] for entry in plan(source, scheme)["loads"][:2]] == [False, True]
    in_transformers, in_vllm = plan(source, scheme, target="transformers")["loads"][:2]
    assert in_transformers["loads"] and not in_vllm["loads"]


@pytest.mark.parametrize(("source", "safe"), [(MOE, "int8-group128"), (f"{MOE}+ragged", "fp8-token")])
def test_where_only_int8_inputs_would_load_the_advice_is_a_safe_scheme_that_does(plan, source, safe):
    with pytest.raises(qconvert.InputError, match=f"use {safe}") as refusal:
        plan(source, "int8-row", target="vllm")
    assert "--activations" not in str(refusal.value)
    assert vllm(plan(source, safe, target="vllm"))["loads"]


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("source", ["Llama4ForCausalLM+experts", "Qwen3MoeForCausalLM+wide"])
def test_a_skipped_first_layer_and_first_expert_leave_all_experts_stored_in_one_way(plan, source, layout):
    record = plan(source, "nvfp4", layout=layout, skip=["*.0.*"])
    experts = [row for row in record["tensors"] if ".experts." in row["name"]]
    assert all(len(row["shape"]) == 2 for row in experts)
    assert len({row["scheme"] for row in experts if ".layers.1." in row["name"]}) == 1
    assert vllm(record)["loads"]


def test_llama4_with_stacks_beside_separate_experts_is_not_said_to_load(convert, tmp_path):
    output, _ = convert("Llama4ForCausalLM+experts", "fp8-token", skip=["*.0.*"])
    first = "model.layers.0.feed_forward.experts."
    with editing(output) as tensors:
        for name in [name for name in tensors if name.startswith(first)]:
            del tensors[name]
        tensors |= {name: stack for name, stack in load(tmp_path / "source").items() if name.startswith(first)}
    verdict = vllm(qconvert.verify(output, device="cpu"))
    assert verdict["loads"] is False


def test_mistral3_takes_scales_under_transformers_names_but_no_parent_in_its_skip_list(convert):
    output, _ = convert("Mistral3ForConditionalGeneration", "fp8-tensor", layout="fp8", target="vllm")
    assert any(name.endswith(".weight_scale_inv") for name in load(output))
    assert qconvert.verify(output, target="vllm", device="cpu")["passed"]
    with editing_json(output / "config.json") as config:
        config["quantization_config"].pop("ignored_layers", None)
        config["quantization_config"]["modules_to_not_convert"] = ["vision_tower", "multi_modal_projector", "lm_head"]
    verdict = vllm(qconvert.verify(output, device="cpu"))
    assert verdict["loads"] is False and "whole name" in verdict["reason"]


@pytest.mark.parametrize(("scheme", "loads"), [("fp8-tensor", None), ("mxfp8", None), ("fp8-group128", False)])
def test_a_class_that_was_never_built_may_rename_scales_but_has_no_other_kernels(tmp_path, scheme, loads):
    outline = OUTLINES["LlamaForCausalLM"]
    source = write_hollow(outline | {"config": outline["config"] | {"architectures": ["MyLlama"]}}, tmp_path / "source")
    assert vllm(qconvert.quantize(source, scheme, layout="fp8", dry_run=True))["loads"] is loads


def test_a_target_is_not_met_by_quantizing_less(plan):
    with pytest.raises(qconvert.InputError, match="fp8-token"):
        plan("LlamaForCausalLM+ragged", "fp8-block128", target="vllm")


def test_a_class_that_was_never_built_is_unknown(tmp_path):
    outline = OUTLINES["LlamaForCausalLM"]
    source = write_hollow(outline | {"config": outline["config"] | {"architectures": ["MyLlama"]}}, tmp_path / "source")
    assert vllm(qconvert.quantize(source, "fp8-token", dry_run=True))["loads"] is None


def test_a_skipped_layer_is_listed_under_the_prefix_that_vllm_gives_it(convert):
    output, config = convert("BertModel", "int8-row", skip=["*.layer.0.*"])
    rules, entries = LAYERS.architecture("BertModel").renames, config["quantization_config"]["ignore"]
    assert "model.encoder.layer.0.attention.output.qkv_proj" in {renamed(rules, entry) for entry in entries}
    assert qconvert.verify(output, target="vllm", device="cpu")["passed"]
    with editing_json(output / "config.json") as config:
        config["quantization_config"]["ignore"] = [entry for entry in entries if "qkv_proj" not in entry]
    record = qconvert.verify(output, target="vllm", device="cpu")
    assert codes_of(record) == {"target"} and "attention.output.qkv_proj" in vllm(record)["reason"]


@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8", "modelopt"])
@pytest.mark.parametrize("source", ["WhisperForConditionalGeneration", "FalconH1ForCausalLM", "BertModel+narrow"])
def test_any_choice_of_skipped_layers_is_spelled_so_that_vllm_finds_it(plan, source, layout):
    scheme = "fp8-block128" if layout == "fp8" else "nvfp4"
    modules = [row["name"] for row in plan(source, scheme, layout=layout)["tensors"] if row["quantized"]]
    for seed in range(5):
        skip = random.Random(seed).sample(modules, 2)
        assert "looks" not in vllm(plan(source, scheme, layout=layout, skip=skip))["reason"], skip


def test_layers_that_it_never_quantizes_are_spared_and_need_no_entry(convert):
    output, _ = convert(KIMI, "mxfp4", target="vllm")
    assert all(".experts." in name for name in load(output) if name.endswith("weight_packed"))
    with editing_json(output / "config.json") as config:
        config["quantization_config"]["ignore"] = []
    assert qconvert.verify(output, target="vllm", device="cpu")["passed"]


def test_fp8_experts_of_deepseek_v4_are_declared(convert):
    output, config = convert("DeepseekV4ForCausalLM", "fp8-block128", layout="fp8")
    assert config["expert_dtype"] == "fp8"
    with editing_json(output / "config.json") as config:
        del config["expert_dtype"]
    assert "expert_dtype" in vllm(qconvert.verify(output, device="cpu"))["reason"]


def test_experts_with_a_stack_for_each_projection_go_apart_and_come_back(convert, tmp_path):
    output, _ = convert("Step3p5ForCausalLM", "fp8-token", target="vllm")
    source, stored, name = load(tmp_path / "source"), load(output), "model.layers.1.moe.experts.2.up_proj.weight"
    stack = source["model.layers.1.moe.up_proj.weight"].float()
    assert torch.allclose(stored[name].float() * stored[f"{name}_scale"], stack[2], rtol=0.07, atol=1e-4)
    assert qconvert.verify(output, tmp_path / "source", device="cpu")["passed"]
    qconvert.dequantize(output, output=tmp_path / "back", device="cpu")
    assert {name: each.shape for name, each in load(tmp_path / "back").items()} == {
        n: t.shape for n, t in source.items()
    }


@pytest.mark.parametrize(("source", "is_fused"), [(KIMI, True), ("Step3p5ForCausalLM", False)])
def test_the_architecture_decides_whether_a_gate_is_fused_with_the_queries(source, is_fused):
    parent, leaves = "model.layers.41.self_attn", ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj")
    model = Model(OUTLINES[source]["config"], {f"{parent}.{leaf}.weight": (8, 8) for leaf in leaves})
    assert (scheme_set(model, f"{parent}.g_proj") == scheme_set(model, f"{parent}.q_proj")) == is_fused


@pytest.mark.parametrize(("class_name", "findings"), [("Step3p5ForCausalLM", []), ("Novel", ["warning"])])
def test_a_gate_that_may_not_be_fused_fails_no_release(convert, class_name, findings):
    output, _ = convert("Step3p5ForCausalLM", "fp8-token", skip=["*.g_proj"])
    with editing_json(output / "config.json") as config:
        config["architectures"] = [class_name]
    record = qconvert.verify(output, device="cpu")
    assert sorted({each["severity"] for each in record["findings"]}) == findings


def test_comfyui_takes_its_own_layout_and_only_float32_scales(model, tmp_path):
    record = qconvert.quantize(model, "fp8-tensor", layout="comfyui", output=tmp_path / "out", device="cpu")
    assert [entry["loads"] for entry in record["loads"][:3]] == [False, False, True]
    with editing(tmp_path / "out") as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if name.endswith("_scale")}
    assert codes_of(qconvert.verify(tmp_path / "out", target="comfyui", device="cpu")) == {"target"}


def test_every_rule_objects_in_one_short_sentence_and_says_how_it_is_known():
    layouts = {"dense", *(reader.name for reader in READERS)}
    for rule in (rule for engine in ENGINES.values() for rule in (*engine.weight_rules, *engine.model_rules)):
        assert not rule.loads and set(rule.layouts) <= layouts
        assert re.match("ran |read in |not run", rule.evidence)
        assert rule.reason.endswith(".") and len(rule.reason) <= 110


def test_a_broken_checkpoint_is_not_said_to_load(convert):
    output, _ = convert("LlamaForCausalLM", "fp8-token")
    with editing(output) as tensors:
        del tensors["model.layers.0.mlp.down_proj.weight_scale"]
    assert [entry["loads"] for entry in qconvert.verify(output, device="cpu")["loads"][:3]] == [None, None, False]


@pytest.mark.parametrize("name", ["model.layers.#.self_attn.q_proj", "model.layers.{1}.mlp.up_proj", "layers.0|"])
def test_a_name_with_marks_of_the_tables_stays_text(name):
    model = Model(OUTLINES["LlamaForCausalLM"]["config"], {})
    assert (LAYERS.layer(model, name), model.transformers_name(name)) == (None, None)
