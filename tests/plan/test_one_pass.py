"""Quantized sources, changes of layout, --like and resharding."""

import json

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from tests import checkpoints
from tests.checkpoints import DOWN, OUT, editing, load, normal


def form(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load(folder).items()}


def same_tensors(first, second):
    a, b = load(first), load(second)
    return form(first) == form(second) and all(
        torch.equal(a[n].flatten().view(torch.uint8), b[n].flatten().view(torch.uint8)) for n in a
    )


def test_one_pass_equals_two_through_fp32(tmp_path, model):
    qconvert.quantize(model, "fp8-block128", layout="fp8", output=tmp_path / "fp8")
    assert qconvert.quantize(tmp_path / "fp8", "nvfp4", output=tmp_path / "direct")["passed"]
    qconvert.dequantize(tmp_path / "fp8", dtype="float32", output=tmp_path / "wide")
    qconvert.quantize(tmp_path / "wide", "nvfp4", output=tmp_path / "indirect")
    assert same_tensors(tmp_path / "direct", tmp_path / "indirect")


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("fp8-block128", "fp8"), ("nvfp4", "modelopt"), ("nvfp4", "comfyui"), ("fp8-tensor", "comfyui")],
)
def test_a_change_of_layout_keeps_the_codes(tmp_path, model, scheme, layout):
    qconvert.quantize(model, scheme, skip=["*.o_proj"], output=tmp_path / "a")
    record = qconvert.quantize(tmp_path / "a", layout=layout, output=tmp_path / "b")
    assert record["summary"]["layout"] == layout and record["summary"]["max_relative_error"] < 2e-7
    qconvert.quantize(tmp_path / "b", scheme, layout="compressed-tensors", output=tmp_path / "c")
    first, last = load(tmp_path / "a"), load(tmp_path / "c")
    assert first.keys() == last.keys() and last[f"{OUT}.weight"].dtype == torch.bfloat16
    for name, tensor in first.items():
        assert torch.allclose(tensor.float(), last[name].float(), rtol=2e-7 * ("global" in name), atol=0), name


def test_the_same_scheme_and_layout_again_is_refused(tmp_path, model):
    qconvert.quantize(model, "nvfp4", output=tmp_path / "q")
    with pytest.raises(qconvert.InputError, match="already"):
        qconvert.quantize(tmp_path / "q", "nvfp4")
    with pytest.raises(qconvert.InputError, match="nothing to dequantize"):
        qconvert.dequantize(model)


@pytest.mark.parametrize("scheme", ["nvfp4", "int4-group32-asym", "fp8-block128"])
def test_the_dense_layout_holds_what_dequantize_would_give(tmp_path, model, scheme):
    qconvert.quantize(model, scheme, output=tmp_path / "q")
    qconvert.dequantize(tmp_path / "q", output=tmp_path / "back")
    assert qconvert.quantize(model, scheme, layout="dense", output=tmp_path / "rounded")["passed"]
    assert same_tensors(tmp_path / "back", tmp_path / "rounded")
    assert qconvert.verify(tmp_path / "rounded", model)["passed"]


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "nvfp4", "set": {"*.down_proj": "int8-row"}, "skip": ["*.o_proj"]},
        {"scheme": "fp8-block128", "layout": "fp8"},
        {"scheme": "nvfp4", "layout": "modelopt"},
        {"scheme": "nvfp4", "layout": "comfyui"},
    ],
)
def test_like_gives_a_fine_tune_the_vendors_form(tmp_path, model, options):
    tune = checkpoints.llama(tmp_path / "tune", seed=50)
    qconvert.quantize(model, output=tmp_path / "vendor", **options)
    assert qconvert.quantize(tune, like=tmp_path / "vendor", output=tmp_path / "like")["passed"]
    qconvert.quantize(tune, output=tmp_path / "direct", **options)
    assert same_tensors(tmp_path / "like", tmp_path / "direct")
    for file in (tmp_path / "vendor").glob("*config.json"):
        assert json.loads(file.read_text()) == json.loads((tmp_path / "like" / file.name).read_text())


def test_like_adds_the_fine_tunes_own_layers_to_the_ignore_list(tmp_path, model):
    qconvert.quantize(model, "nvfp4", output=tmp_path / "vendor")
    with editing(model) as tensors:
        tensors["score.weight"] = normal(2, 128)
    assert qconvert.quantize(model, like=tmp_path / "vendor", output=tmp_path / "like")["passed"]
    assert "score" in json.loads((tmp_path / "like/config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize("as_file", [False, True])
def test_like_adds_them_to_a_side_file_and_to_a_files_own_description(tmp_path, model, as_file):
    qconvert.quantize(model, "nvfp4", layout="modelopt", output=tmp_path / "vendor")
    tensors = load(model) | {"score.weight": normal(2, 128)}
    tune = checkpoints.save_folder(tmp_path / "tune", [tensors])
    source, output = (
        (tune / "model.safetensors", tmp_path / "like.safetensors") if as_file else (tune, tmp_path / "like")
    )
    assert qconvert.quantize(source, like=tmp_path / "vendor", output=output)["passed"]
    if not as_file:
        with checkpoints.editing_json(output / "config.json") as config:
            del config["quantization_config"]  # which leaves hf_quant_config.json to speak
    assert not qconvert.verify(output)["findings"]


def test_resharding_alone_keeps_the_config_and_cache_scales(tmp_path):
    tensors = {
        f"{DOWN}.weight": normal(16, 16).to(torch.float8_e4m3fn),
        f"{DOWN}.weight_scale": torch.tensor(2.0),
        "model.layers.0.self_attn.k_scale": torch.tensor(0.5),
    }
    config = checkpoints.CONFIG | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    vendor = checkpoints.save_folder(tmp_path / "vendor", [tensors], config)
    record, out = qconvert.quantize(vendor, max_shard_size="1GB"), tmp_path / "vendor-resharded"
    assert record["passed"] and record["tensors"][0]["reason"] == "as in the source"
    assert same_tensors(vendor, out) and json.loads((out / "config.json").read_text()) == config


@pytest.mark.parametrize("change", [{"max_shard_size": "1GB"}, {"layout": "modelopt"}, {"layout": "dense"}])
def test_codes_that_are_only_moved_keep_the_limit_of_the_margin_that_chose_them(tmp_path, model, change):
    assert qconvert.quantize(model, "mxfp4", margin=2, output=tmp_path / "first")["passed"]
    assert qconvert.quantize(tmp_path / "first", output=tmp_path / "moved", **change)["passed"]
    assert not qconvert.verify(tmp_path / "moved", model)["findings"]


def test_like_refuses_another_model(tmp_path, model):
    qconvert.quantize(checkpoints.llama(tmp_path / "wide", inner=384), "fp8-token", output=tmp_path / "vendor")
    with pytest.raises(qconvert.InputError, match="another shape"):
        qconvert.quantize(model, like=tmp_path / "vendor")
    with editing(model) as tensors:
        del tensors[f"{OUT}.weight"]
    with pytest.raises(qconvert.InputError, match="does not have"):
        qconvert.quantize(model, like=tmp_path / "vendor")


def test_input_scales_are_carried_borrowed_or_dropped_aloud(tmp_path):
    tensors = {
        f"{DOWN}.weight": normal(16, 16).to(torch.float8_e4m3fn),
        f"{DOWN}.weight_scale": torch.tensor(2.0),
        f"{DOWN}.input_scale": torch.tensor(0.25),
    }
    config = checkpoints.CONFIG | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    vendor = checkpoints.save_folder(tmp_path / "vendor", [tensors], config)
    qconvert.quantize(vendor, layout="compressed-tensors", output=tmp_path / "moved")
    assert load(tmp_path / "moved")[f"{DOWN}.input_scale"].item() == 0.25
    record = qconvert.dequantize(vendor, output=tmp_path / "dense")
    assert list(load(tmp_path / "dense")) == [f"{DOWN}.weight"] and "input_scale" in record["notes"][0]
    record = qconvert.quantize(tmp_path / "dense", like=vendor, output=tmp_path / "like")
    assert form(tmp_path / "like") == form(vendor) and "copied from" in record["notes"][0]


@pytest.mark.parametrize("notes", [0, 5_000, 30_000, 70_000])
def test_a_shards_metadata_counts_towards_its_size(tmp_path, notes):
    tensors = {f"model.layers.{n}.mlp.down_proj.weight": normal(32, 64, seed=n) for n in range(60)}
    source = checkpoints.save_folder(tmp_path / "source", [tensors])
    save_file(tensors, source / "model.safetensors", {"format": "pt", "notes": "n" * notes})
    assert qconvert.quantize(source, "fp8-token", output=tmp_path / "out", max_shard_size="60KB")["passed"]
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert max(sizes) <= 60_000 and len(sizes) < 10 if notes < 60_000 else len(sizes) == len(tensors)


@pytest.mark.parametrize(("size", "several"), [("60KB", True), ("1GB", False)])
def test_resharding_keeps_every_tensor_within_the_size(tmp_path, model, size, several):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "plain")
    qconvert.quantize(model, "fp8-token", output=tmp_path / "resharded", max_shard_size=size)
    shards = list((tmp_path / "resharded").glob("*.safetensors"))
    assert same_tensors(tmp_path / "plain", tmp_path / "resharded")
    assert (
        (len(shards) > 2 and all(path.stat().st_size <= 60_000 for path in shards))
        if several
        else [path.name for path in shards] == ["model.safetensors"]
    )
    assert not qconvert.verify(tmp_path / "resharded", model)["findings"]


def test_the_scales_of_a_quantized_source_can_be_widened(model, tmp_path):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "narrow", device="cpu")
    assert qconvert.quantize(tmp_path / "narrow", scale_dtype="float32", output=tmp_path / "wide", device="cpu")[
        "passed"
    ]
    narrow, wide = load(tmp_path / "narrow"), load(tmp_path / "wide")
    assert {tensor.dtype for name, tensor in wide.items() if name.endswith("_scale")} == {torch.float32}
    assert all(torch.equal(wide[name].float(), tensor.float()) for name, tensor in narrow.items())
    with pytest.raises(qconvert.InputError, match="already"):
        qconvert.quantize(tmp_path / "wide", scale_dtype="float32", dry_run=True)
