"""What a conversion does when the user names only a scheme: its activations, its scale rule and its layout."""

import json

import pytest

import qconvert
from qconvert.layouts.registry import WRITERS
from qconvert.pipeline import read
from qconvert.plan.quantize.layout_choice import choose_layout
from qconvert.plan.recipe import make_recipe, read_recipe
from qconvert.plan.request import Request
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES
from tests.checkpoints import DOWN, shard_bytes


def activations_of(folder):
    """For each quantized module, how the output tells engines to treat its inputs."""
    (stored,) = read(folder, {})
    return {weight.module: weight.activations for weight in stored.reading.weights.quantized}


@pytest.mark.parametrize("layout", WRITERS)
def test_only_fp8_layers_have_their_inputs_rounded_by_default(model, layout):
    (source,) = read(model, {})
    rounded = set()
    for name in SCHEMES:
        try:
            plan = choose_layout(source, Request(make_recipe(name), ScaleRule(), layout))
        except qconvert.InputError:
            continue
        rounded |= {name for op in plan.operations.kinds if op.target.activations != "none"}
    assert all("fp8" in name for name in rounded)
    assert rounded or layout in ("gpt-oss", "mlx", "torchao")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"scheme": "int8-row"}, "none"),
        ({"scheme": "int8-row", "target": "vllm"}, "none"),
        ({"scheme": "W8A8"}, "dynamic"),
        ({"scheme": "int8-row", "activations": "dynamic"}, "dynamic"),
        ({"scheme": "FP8_DYNAMIC", "set": {"*.down_proj": "int8-row"}}, "none"),
        ({"scheme": "fp8-token", "set": {"*.down_proj": "W8A8"}}, "dynamic"),
    ],
)
def test_int8_inputs_are_rounded_only_on_request(model, tmp_path, options, wanted):
    record = qconvert.quantize(model, transform="none", output=tmp_path / "out", **options)
    assert activations_of(tmp_path / "out")[DOWN] == wanted
    assert any("int8" in note for note in record["notes"]) == (wanted == "dynamic")
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    (group,) = (each for each in groups.values() if each["weights"]["type"] == "int")
    assert (group["input_activations"] is None) == (wanted == "none")


def test_a_saved_recipe_keeps_w8a8(tmp_path):
    (tmp_path / "recipe.toml").write_text(make_recipe("nvfp4", set={"*.down_proj": "W8A8"}).toml())
    assert read_recipe(tmp_path / "recipe.toml").sets_w8a8


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"scheme": "nvfp4"}, "search"),
        ({"scheme": "int4-group32"}, "search"),
        ({"scheme": "fp8-token", "set": {"*.down_proj": "nvfp4"}}, "search"),
        ({"scheme": "fp8-token"}, "max"),
        ({"scheme": "mxfp4"}, "max"),
        ({"scheme": "int4-group32-asym"}, "max"),
        ({"scheme": "nvfp4", "margin": 1}, "max"),
    ],
)
def test_the_default_rule_gives_the_bytes_of_the_rule_that_is_recorded(model, tmp_path, options, rule):
    record = qconvert.quantize(model, output=tmp_path / "default", **options)
    assert record["options"]["scale_rule"] == rule
    qconvert.quantize(model, output=tmp_path / "named", scale_rule=rule, **options)
    assert shard_bytes(tmp_path / "default") == shard_bytes(tmp_path / "named")


def test_the_max_rule_can_still_be_named(model, tmp_path):
    searched = qconvert.quantize(model, "nvfp4", output=tmp_path / "searched")
    plain = qconvert.quantize(model, "nvfp4", scale_rule="max", output=tmp_path / "plain")
    assert searched["summary"]["relative_error"] < 0.95 * plain["summary"]["relative_error"]


def test_a_target_is_met_by_any_layout_that_its_engine_loads(tmp_path):
    import transformers

    config = transformers.Dinov2Config(hidden_size=128, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    record = qconvert.quantize(tmp_path / "model", "fp8-token", target="transformers", output=tmp_path / "out")
    assert record["passed"] and record["summary"]["layout"] == "torchao"
    _, found = transformers.Dinov2Model.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
