"""Our torchao outputs, run by diffusers and by transformers."""

import diffusers
import pytest
import torch
import transformers

import qconvert
from qconvert.engines.diffusers.runner import call_for
from tests.checkpoints import contents, relative_error
from tests.layouts.files import FOREIGN, load, quantize, read
from tests.sweeps import sample
from tools.tiny_pipelines import save_pipeline

TINY = FOREIGN.parent / "tiny-llama"


def reason_of_diffusers(record):
    return next(each["reason"] for each in record["loads"] if each["engine"] == "diffusers")


def picture(folder, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    return pipeline, pipeline(**call_for(pipeline) | {"num_inference_steps": 3})[0]


def is_quantized(module):
    return any(hasattr(parameter, "qdata") for parameter in module.parameters())


@sample(name=["wan"])
@pytest.mark.parametrize(
    ("name", "scheme"), [("flux", "fp8-token"), ("sd3", "int8-row"), ("wan", "fp8-token"), ("unet", "fp8-tensor")]
)
def test_a_pipeline_runs_with_every_denoiser_converted_and_the_rest_as_it_was(tmp_path, name, scheme):
    source = save_pipeline(name, tmp_path / name, torch.float32)
    out = quantize(source, tmp_path / "out", scheme=scheme, target="diffusers", max_shard_size="300KB")
    (pipeline, found), (_, wanted) = picture(out, dtype=torch.float32), picture(source)
    assert 0 < relative_error(wanted, found) < 0.05
    modules = {key: each for key, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    assert all(is_quantized(each) == key.startswith(("transformer", "unet")) for key, each in modules.items())
    assert contents(out / "text_encoder") == contents(source / "text_encoder")
    record = qconvert.verify(out, source, target="diffusers")
    assert record["passed"] and "dtype=torch.float32" in reason_of_diffusers(record)


def test_a_text_encoder_is_converted_only_if_a_rule_names_it(tmp_path):
    source = save_pipeline("flux", tmp_path / "flux")
    rules = {"text_encoder_2": "int8-row", "*.ff.*": "int8-row"}
    out = quantize(source, tmp_path / "out", scheme="fp8-token", target="diffusers", set=rules)
    pipeline, _ = picture(out)
    assert is_quantized(pipeline.text_encoder_2) and not is_quantized(pipeline.text_encoder)
    record = qconvert.verify(out, source, run="diffusers")
    assert record["passed"] and 0 < record["summary"]["engine"]["output_error"] < 0.1, record["findings"]
    assert {row["scheme"] for row in record["tensors"] if "text_encoder_2/" in row["name"]} == {"dense", "int8-row"}
    assert qconvert.dequantize(out, output=tmp_path / "back")["passed"]
    assert load(tmp_path / "back/text_encoder_2").keys() == load(source / "text_encoder_2").keys()
    assert qconvert.verify(tmp_path / "back", out)["passed"]
    like = quantize(source, tmp_path / "like", like=out)
    assert read(like / "text_encoder_2").weights == read(out / "text_encoder_2").weights


@sample(2)
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [("fp8-token", None), ("fp8-token", "dynamic"), ("int8-row", "dynamic"), ("int8-group128", None)],
)
def test_transformers_runs_it(tmp_path, scheme, activations):
    options = {"layout": "torchao", "target": "transformers", "activations": activations, "transform": "none"}
    out = quantize(TINY, tmp_path / "out", scheme=scheme, **options)
    models = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (TINY, out))
    wanted, found = (model(torch.arange(12)[None]).logits.detach() for model in models)
    assert 0 < relative_error(wanted, found) < 0.1
    assert read(out).weights["model.layers.0.mlp.down_proj.weight"].scheme_name == scheme


def test_another_layout_of_a_pipeline_says_what_diffusers_takes(tmp_path):
    record = qconvert.quantize(save_pipeline("sd3", tmp_path / "sd3"), "fp8-token", dry_run=True)
    assert not any(each["loads"] for each in record["loads"]) and "--target diffusers" in reason_of_diffusers(record)
