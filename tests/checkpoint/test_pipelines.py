"""Diffusers pipelines with more than one denoiser."""

import json
import shutil

import pytest
import torch

import qconvert
from tests.checkpoint.test_parts import cut, flip, put
from tests.checkpoints import (
    codes_of,
    contents,
    decode,
    editing,
    editing_json,
    load,
    normal,
    relative_error,
    shard_bytes,
)
from tests.stand_in_hub import REPO, serving

FILE = "diffusion_pytorch_model.safetensors"
DENOISERS = ("transformer", "transformer_2")
LAYERS = [f"blocks.{number}.ffn.net.2" for number in range(4)]


def make_pipeline(folder, classes):
    for seed, (name, kind) in enumerate(classes.items()):
        tensors = {f"{layer}.weight": normal(128, 128, seed=10 * seed + n) for n, layer in enumerate(LAYERS)}
        put(folder, f"{name}/{FILE}", tensors | {f"blocks.0.only_{name}.weight": normal(16, 128)})
        put(folder, f"{name}/config.json", {"_class_name": kind})
    listing = {name: ["diffusers", kind] for name, kind in classes.items()}
    put(folder, "model_index.json", listing | {"_class_name": "Pipeline", "transformer_3": [None, None]})
    return folder


@pytest.fixture
def source(tmp_path):
    classes = dict.fromkeys(DENOISERS, "WanTransformer3DModel") | {"vae": "AutoencoderKLWan"}
    return make_pipeline(tmp_path / "pipeline", classes)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def schemes(record):
    return {row["name"].removesuffix(".weight"): row["scheme"] for row in record["tensors"]}


def quantized_parts(record):
    return {name.partition("/")[0] for name, scheme in schemes(record).items() if scheme != "dense"}


def test_every_denoiser_is_converted_inspected_verified_and_decoded(tmp_path, source, out):
    record = qconvert.quantize(source, "fp8-token", output=out, min_quantized=0.99)
    assert record["passed"] and record["summary"]["files"] == record["source"]["files"] == 2
    assert record["summary"]["worst_tensor"] in {row["name"] for row in record["tensors"]}
    assert qconvert.dequantize(out, output=tmp_path / "back")["passed"]
    for part in DENOISERS:
        decoded, name = decode(load(out / part), LAYERS[0], "fp8-token"), f"{LAYERS[0]}.weight"
        assert relative_error(load(source / part)[name], decoded) < 0.04
        assert torch.equal(load(tmp_path / "back" / part)[name], decoded.bfloat16())
        assert "quantization_config" in json.loads((out / part / "config.json").read_text())
    assert contents(out / "vae") == contents(source / "vae")
    checked = qconvert.verify(out, source)
    assert not checked["findings"] and checked["summary"] == record["summary"]
    assert schemes(qconvert.inspect(out, stats=True)) == schemes(checked) == schemes(record)
    assert qconvert.verify(out / "transformer_2", source)["passed"]


def test_denoisers_are_known_by_name_or_class(tmp_path):
    wanted = {"prior": "WuerstchenPrior", "decoder": "StableCascadeUNet", "unconditional_transformer": "Custom"}
    others = {"prior_text_encoder": "CLIPTextModel", "controlnet": "ControlNetUnionModel", "vqgan": "PaellaVQModel"}
    record = qconvert.quantize(make_pipeline(tmp_path / "p", wanted | others), "fp8-token", dry_run=True)
    assert quantized_parts(record) == set(wanted)


def test_patterns_reach_one_denoiser_or_all(source):
    rules = {"transformer_2/blocks.1": "int8-row", "*.only_transformer_2": "dense"}
    found = schemes(qconvert.quantize(source, "fp8-token", skip=["blocks.3"], set=rules, dry_run=True))
    assert [found[f"transformer/{layer}"] for layer in LAYERS] == ["fp8-token"] * 3 + ["dense"]
    assert [found[f"transformer_2/{layer}"] for layer in LAYERS] == ["fp8-token", "int8-row", "fp8-token", "dense"]
    assert found["transformer_2/blocks.0.only_transformer_2"] == "dense"
    for pattern, words in (("*.nowhere", "matches no module"), ("vae/*", "names no denoiser"), ("*", "Nothing")):
        with pytest.raises(qconvert.InputError, match=words):
            qconvert.quantize(source, "fp8-token", skip=[pattern])


def test_a_denoiser_that_stays_unquantized_counts_and_can_follow_later(tmp_path, source, out):
    half = {"skip": ["transformer_2"], "output": out}
    assert codes_of(qconvert.quantize(source, "fp8-token", min_quantized=0.9, **half)) == {"min-quantized"}
    assert quantized_parts(qconvert.quantize(source, "fp8-token", **half)) == {"transformer"}
    assert codes_of(qconvert.verify(out, source, min_quantized=0.9)) == {"min-quantized"}
    assert qconvert.dequantize(out)["passed"] and qconvert.quantize(out, max_shard_size="50kB")["passed"]
    assert quantized_parts(qconvert.quantize(source, like=out, output=tmp_path / "like")) == {"transformer"}
    assert quantized_parts(qconvert.quantize(out, "fp8-token", output=tmp_path / "rest")) == set(DENOISERS)
    assert qconvert.verify(tmp_path / "rest", source)["passed"]


def test_a_budget_s_recipe_makes_the_same_pipeline_again(tmp_path, source, out):
    record = qconvert.quantize(source, "nvfp4", budget=6, output=out)
    assert set(record["summary"]["schemes"]) == {"nvfp4", "fp8-token"} and record["summary"]["bits_per_weight"] <= 6
    assert schemes(qconvert.quantize(source, recipe=out / "qconvert-recipe.toml", dry_run=True)) == schemes(record)


def test_a_recipe_s_skip_of_one_denoiser_yields_to_a_flag(tmp_path, source):
    (tmp_path / "recipe.toml").write_text('scheme = "fp8-token"\nskip = ["transformer_2/*"]')
    rules = {"transformer_2/blocks.1": "fp8-token"}
    found = schemes(qconvert.quantize(source, recipe=tmp_path / "recipe.toml", set=rules, dry_run=True))
    assert [found[f"transformer_2/{layer}"] for layer in LAYERS] == ["dense", "fp8-token", "dense", "dense"]
    assert {found[f"transformer/{layer}"] for layer in LAYERS} == {"fp8-token"}


def test_one_stage_resumes_all_denoisers_and_the_hub_gives_the_same(tmp_path, source, out):
    failed = qconvert.quantize(source, "nvfp4", output=out, max_error=0.001)
    assert {finding["subject"].partition("/")[0] for finding in failed["findings"]} == set(DENOISERS)
    assert not out.exists() and qconvert.quantize(source, "nvfp4", output=out)["run"]["resumed_files"] == 2
    with serving(tmp_path / "home") as hub:
        hub.add(source)
        assert qconvert.quantize(REPO, "nvfp4", output=tmp_path / "remote")["passed"]
    assert shard_bytes(tmp_path / "remote") == shard_bytes(out)


@pytest.mark.parametrize("part", ["transformer_2", "vae"])
def test_damage_to_any_component_fails(source, out, part):
    qconvert.quantize(source, "fp8-token", output=out, skip=["blocks.3"])
    shutil.copy(out / "transformer" / FILE, out / part / FILE)
    findings = qconvert.verify(out, source)["findings"]
    assert "copy-differs" in {finding["code"] for finding in findings}
    assert all(finding["subject"].startswith(f"{part}/") for finding in findings)
    cut(out / part / FILE)
    assert codes_of(qconvert.verify(out)) == {"broken-file"}
    shutil.rmtree(out / part)
    assert [finding["code"] for finding in qconvert.verify(out)["findings"]] == ["missing-file"]
    with editing_json(out / "model_index.json") as listing:
        del listing[part]
    assert codes_of(qconvert.verify(out, source)) == {"missing-file", "side-file-differs"}


def test_a_component_is_the_same_however_it_is_sharded(source, out):
    qconvert.quantize(source, "fp8-token", output=out)
    files = {name: f"part{number}.safetensors" for number, name in enumerate(load(out / "vae"))}
    for name, tensor in load(out / "vae").items():
        put(out / "vae", files[name], {name: tensor})
    (out / "vae" / FILE).unlink()
    put(out / "vae", f"{FILE}.index.json", {"weight_map": files})
    assert [finding["code"] for finding in qconvert.verify(out, source)["findings"]] == ["index-metadata"]
    put(out / "vae", f"{FILE}.index.json", {"metadata": {}, "weight_map": files})
    put(out / "vae", f"{FILE}.index.fp16.json", {"weight_map": {"x": "not-downloaded.safetensors"}})
    assert not qconvert.verify(out, source)["findings"]
    flip(out / "vae/part1.safetensors")
    assert codes_of(qconvert.verify(out, source)) == {"copy-differs"}


def test_a_component_that_was_quantized_by_itself_is_held_to_its_scheme(tmp_path, out):
    source = make_pipeline(tmp_path / "p", {"transformer": "Custom", "text_encoder": "T5EncoderModel"})
    qconvert.quantize(source, "fp8-token", output=out)
    qconvert.quantize(source / "text_encoder", "nvfp4", output=out / "text_encoder", overwrite=True)
    assert not qconvert.verify(out, source)["findings"]
    with editing(out / "text_encoder") as tensors:
        tensors[f"{LAYERS[0]}.weight_global_scale"] *= 2
    assert "max-error" in codes_of(qconvert.verify(out, source))


def test_a_component_that_was_cast_passes_only_within_a_limit_that_the_user_sets(source, out):
    values = normal(64, 64, dtype=torch.float32)
    put(source, f"vae/{FILE}", {"decoder.proj.weight": values})
    shutil.copytree(source, out)
    put(out, f"vae/{FILE}", {"decoder.proj.weight": values.bfloat16()})
    assert codes_of(qconvert.verify(out, source, device="cpu")) == {"copy-differs"}
    assert qconvert.verify(out, source, max_error=0.01, device="cpu")["passed"]
