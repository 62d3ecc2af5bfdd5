import math
import shutil

import pytest
import torch

import qconvert
from qconvert import InputError
from qconvert.checkpoint.side_files import RECIPE_FILE
from tests import checkpoints
from tests.checkpoints import DOWN, K, Q, V
from tests.inference import models
from tests.sweeps import sample


def bits_of(record):
    rows = [row for row in record["tensors"] if row["quantized"]]
    return 8 * sum(row["bytes"] for row in rows) / sum(row["parameters"] for row in rows)


def lifted(record):
    return {row["name"].removesuffix(".weight") for row in record["tensors"] if row["scheme"].startswith("fp8")}


@pytest.mark.parametrize(("scheme", "budget"), [("nvfp4", 4.6), ("nvfp4", 6), ("mxfp4", 5.5), ("int4-group32", 7.5)])
def test_the_budget_is_met_and_nearly_spent(scheme, budget, llama):
    # The largest fused set is a fifth of this model, and lifting it adds under 0.9 bits to the average.
    assert budget - 0.9 < bits_of(qconvert.quantize(llama, scheme, budget=budget, dry_run=True)) <= budget


def test_a_large_budget_lifts_all_but_what_the_user_has_set_or_skipped(llama):
    record = qconvert.quantize(llama, "nvfp4", budget=16, set={Q: "nvfp4"}, skip=[DOWN], dry_run=True)
    assert len(lifted(record)) == 10
    assert lifted(record).isdisjoint({Q, K, V, DOWN})


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "llama4_text"])
def test_the_saved_recipe_gives_the_same_shards(model_type, tmp_path):
    source = models.save(models.build(model_type), tmp_path / "model")
    record = qconvert.quantize(source, "nvfp4", budget=7.7, scale_rule="search", output=tmp_path / "first", threads=3)
    assert any("experts" in name for name in lifted(record)) == (model_type != "llama")
    assert 5 < bits_of(record) <= 7.7
    qconvert.quantize(source, recipe=tmp_path / "first" / RECIPE_FILE, output=tmp_path / "again")
    first, again = (
        checkpoints.contents(tmp_path / name, (RECIPE_FILE, "qconvert-report.json")) for name in ("first", "again")
    )
    assert first == again


def test_a_single_file_gets_its_recipe_beside_it(llama, tmp_path):
    source = shutil.copy(llama / "model.safetensors", tmp_path / "alone.safetensors")
    qconvert.quantize(source, "nvfp4", budget=6, dry_run=True)
    assert [path.name for path in tmp_path.iterdir()] == ["alone.safetensors"]
    assert lifted(qconvert.quantize(source, "nvfp4", budget=6, output=tmp_path / "first.safetensors"))
    qconvert.quantize(source, recipe=tmp_path / f"first.{RECIPE_FILE}", output=tmp_path / "again.safetensors")
    assert (tmp_path / "first.safetensors").read_bytes() == (tmp_path / "again.safetensors").read_bytes()


def test_that_recipe_takes_the_outputs_whole_name_and_the_report_says_so(llama, tmp_path):
    output, report = tmp_path / "llama-1.5b", tmp_path / "report.md"
    qconvert.quantize(llama / "model.safetensors", "nvfp4", budget=6, output=output, report=report)
    assert (tmp_path / f"llama-1.5b.{RECIPE_FILE}").exists() and RECIPE_FILE in report.read_text()


def test_a_budget_is_not_ignored_where_the_schemes_are_kept(llama, tmp_path):
    qconvert.quantize(llama, "nvfp4", output=tmp_path / "q")
    with pytest.raises(InputError, match="--budget"):
        qconvert.quantize(tmp_path / "q", budget=6, max_shard_size="1GB", dry_run=True)


def test_of_two_like_layers_the_louder_is_lifted_which_leaves_the_model_closer(llama, text, tmp_path):
    source, loud = shutil.copytree(llama, tmp_path / "model"), DOWN.replace(".0.", ".1.")
    with checkpoints.editing(source) as tensors:
        tensors[f"{loud}.weight"] *= 30
    others = {"*.self_attn": "nvfp4", "*.up_proj": "nvfp4"}
    record = qconvert.quantize(source, "nvfp4", scale_rule="max", set=others, budget=5, output=tmp_path / "ours")
    assert lifted(record) == {loud}
    qconvert.quantize(source, "nvfp4", scale_rule="max", set={DOWN: "fp8-token"}, output=tmp_path / "other")
    ours, other = (
        qconvert.verify(tmp_path / name, source, logits=True, text=text)["summary"]["logits"]["kl"]
        for name in ("ours", "other")
    )
    assert ours < other


@pytest.mark.parametrize(
    ("scheme", "budget", "cause"),
    [
        ("nvfp4", 4.5, r"take 4\.508 bits"),
        ("nvfp4", 0, "Give an average"),
        ("nvfp4", math.nan, "Give an average"),
        ("fp8-token", 9, "4-bit --scheme"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(scheme, budget, cause, llama):
    with pytest.raises(InputError, match=cause):
        qconvert.quantize(llama, scheme, budget=budget, dry_run=True)


def test_with_gptq_the_budget_goes_where_the_predictions_are_harmed(tmp_path):
    """All layers have the same relative error, but only the second one's MLP has much say in the result."""
    model = models.build("llama", num_hidden_layers=3)
    with torch.no_grad():
        for number in (0, 2):
            model.model.layers[number].mlp.down_proj.weight /= 64
        model.model.layers[1].mlp.down_proj.weight *= 8
    source = models.save(model, tmp_path / "model")
    text = models.write_text(tmp_path / "text.txt", models.token_ids(512))
    options = {"method": "gptq", "transform": "none", "text": text, "activations": "static"}
    record = qconvert.quantize(source, "nvfp4", budget=5.4, output=tmp_path / "first", **options)
    assert record["passed"]
    assert bits_of(record) <= 5.4
    assert {name for name in lifted(record) if "down_proj" in name} == {"model.layers.1.mlp.down_proj"}

    qconvert.quantize(source, recipe=tmp_path / "first" / RECIPE_FILE, output=tmp_path / "again", **options)
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "again/model.safetensors").read_bytes()


@sample(1)
@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "gpt2"])
def test_a_measured_budget_keeps_to_what_the_target_loads(model_type, tmp_path):
    source = models.save(models.build(model_type, hidden_size=128), tmp_path / "model")
    text = models.write_text(tmp_path / "text.txt", models.token_ids(256))
    options = {"method": "gptq", "transform": "none", "text": text, "target": "vllm", "output": tmp_path / "out"}
    record = qconvert.quantize(source, "nvfp4", budget=6.5, **options)
    assert record["passed"]
    assert 5 < bits_of(record) <= 6.5
