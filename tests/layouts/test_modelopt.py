"""ModelOpt's two config forms, and our output beside its own."""

import json
import shutil

import pytest
import torch

from qconvert import InputError
from tests.layouts.files import (
    E4M3,
    FOREIGN,
    assert_same,
    decode,
    fp4_values,
    load,
    problems,
    quantize,
    raw,
    read,
    save,
    scaled,
    scales,
)

LLAMA = FOREIGN / "dense-llama"


def test_the_side_file_alone_describes_a_mixed_checkpoint(tmp_path):
    path = shutil.copytree(FOREIGN / "modelopt-mixed", tmp_path / "old")
    shutil.copy(LLAMA / "config.json", path)
    reading = read(path).whole()
    assert reading.layout == "modelopt"
    assert reading.weights == read(FOREIGN / "modelopt-mixed").weights
    assert {weight.scheme_name for weight in reading.weights.values()} == {"nvfp4", "fp8-tensor", "dense"}


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("mixed", {"quant_algo": "NVFP4", "quantized_layers": {}}, "stored as fp8-tensor, but the config says nvfp4"),
        ("nvfp4", {"quant_algo": "W4A16_NVFP4"}, "hf_quant_config.json: its quant_algo is NVFP4"),
        ("nvfp4", {"ignore": []}, "lm_head: it is unquantized"),
        ("nvfp4", {"ignore": ["lm_head", "model.layers.0.mlp*"]}, "up_proj.weight: it is quantized, but"),
    ],
)
def test_verify_reports_a_config_that_disagrees(name, change, problem, tmp_path):
    path = shutil.copytree(FOREIGN / f"modelopt-{name}", tmp_path / "changed")
    config = json.loads((path / "config.json").read_text())
    config["quantization_config"] |= change
    (path / "config.json").write_text(json.dumps(config))
    assert problem in problems(path)


def test_llama4_experts_are_packed_along_their_middle_axis(tmp_path):
    pairs, grid = raw(2, 24, 16), scales(2, 24, 2).to(E4M3)
    tensors = {
        "e.down_proj": pairs.mT,
        "e.down_proj_weight_scale": grid.mT,
        "e.down_proj_weight_scale_2": torch.tensor(0.5),
    }
    path = save(tmp_path, tensors, quantization={"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    assert_same(decode(path), {"e.down_proj": scaled(fp4_values(pairs), grid, 1, 16).mT / 2})


@pytest.mark.parametrize(
    ("name", "scheme"), [("fp8", "fp8-tensor"), ("fp8-row", "fp8-token"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp8")]
)
def test_a_round_trip_through_compressed_tensors_gives_modelopts_own_tensors(name, scheme, tmp_path):
    template = FOREIGN / f"modelopt-{name}"
    there = quantize(template, tmp_path / "there", scheme=scheme, layout="compressed-tensors")
    back = quantize(there, tmp_path / "back", scheme=scheme, layout="modelopt")
    theirs, ours = load(template), load(back)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype
        torch.testing.assert_close(ours[key].float(), tensor.float(), rtol=3e-7, atol=0)
    sections = [json.loads((path / "hf_quant_config.json").read_text())["quantization"] for path in (template, back)]
    assert {**sections[1], "exclude_modules": None} == {**sections[0], "exclude_modules": None}


def test_nvfp4_with_no_input_scales_is_labelled_weight_only(tmp_path):
    output = quantize(LLAMA, tmp_path / "out", scheme="nvfp4", layout="modelopt")
    assert json.loads((output / "config.json").read_text())["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    side = json.loads((output / "hf_quant_config.json").read_text())["quantization"]
    assert side == {
        "quant_algo": "W4A16_NVFP4",
        "group_size": 16,
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    }


def test_per_tensor_fp8_with_no_calibration_is_refused(tmp_path):
    with pytest.raises(InputError, match="--calibration"):
        quantize(LLAMA, tmp_path / "out", scheme="fp8-tensor", layout="modelopt")
