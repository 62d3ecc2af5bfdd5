"""Checkpoints that other projects' quantizers wrote, against the values that their own decoders gave."""

import json

import pytest
import torch

import qconvert
from tests.layouts.files import FOREIGN, assert_same_bytes, decode, load, quantize, read, save
from tests.sweeps import sample, some

NAMES = sorted(file.stem for file in (FOREIGN / "expected").iterdir())
LLAMAS = [name for name in NAMES if name.startswith(("llmcompressor", "modelopt", "quark")) and "file" not in name]
LLAMAS += [name for name in NAMES if "auto-round" in name]
LAYOUTS = {"llmcompressor": "compressed-tensors", "auto": "auto-round", "gptqmodel": "gptqmodel-fp8"}
# Their scales are read, and never chosen.
READ_ONLY = [name for name in NAMES if name.startswith("gptqmodel") or name in ("gptq-v1-reordered", "gptq-v2-8bit")]
ROW_STEP = 13


def source_of(name):
    return FOREIGN / ("dense-llama" if name in LLAMAS else "dense-layers")


@pytest.mark.parametrize("name", NAMES)
def test_values_equal_those_of_the_librarys_own_decoder(name, tmp_path):
    maker = name.split("-")[0]
    assert read(FOREIGN / name).layout == LAYOUTS.get(maker, maker)
    found = decode(FOREIGN / name, tmp_path)
    for key, expected in load(FOREIGN / "expected" / f"{name}.safetensors").items():
        # Only the library's last rounding, to its output dtype, may differ.
        rounds_scales = "nvfp4" in name + key or name in ("modelopt-mixed", "auto-round-fp8")
        tolerance = torch.finfo(expected.dtype).eps * (2 if rounds_scales else 0.5)
        torch.testing.assert_close(
            found[key][::ROW_STEP].float(),
            expected.float(),
            rtol=tolerance,
            atol=0,
            msg=lambda text, k=key: f"{k}: {text}",
        )


@pytest.mark.parametrize("name", [*LLAMAS, *(name for name in NAMES if name.startswith("comfyui"))])
def test_sound_output_of_other_tools_passes_against_its_source(name):
    record = qconvert.verify(FOREIGN / name, against=source_of(name), device="cpu")
    assert record["passed"], record["findings"]
    assert any(row["relative_error"] for row in record["tensors"])


@pytest.mark.parametrize("name", some(NAMES, 6, "dequantize"))
def test_what_passes_can_be_dequantized_and_passes_again(name, tmp_path):
    assert qconvert.verify(FOREIGN / name, device="cpu")["passed"]
    assert qconvert.dequantize(FOREIGN / name, output=tmp_path / "out", device="cpu")["passed"]
    assert qconvert.verify(tmp_path / "out", FOREIGN / name, device="cpu")["passed"]


@sample(12)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in READ_ONLY])
def test_like_gives_the_templates_tensors_and_config(name, tmp_path):
    template = FOREIGN / name
    values = decode(template, tmp_path)
    config = (
        json.loads((FOREIGN / "dense-llama" / "config.json").read_text()) if name in LLAMAS else {"model_type": "x"}
    )
    output = quantize(save(tmp_path, values, config=config), tmp_path / "like", like=template, transform="none")
    theirs, ours = read(template), read(output)
    assert ours.reader.catalog.quantization == theirs.reader.catalog.quantization
    assert {n: w for n, w in ours.weights.items() if w.scheme} == {n: w for n, w in theirs.weights.items() if w.scheme}
    for key, found in decode(output).items():
        assert (found - values[key]).norm() <= (0.5 if "2bit" in name or name == "auto-round-asym" else 0.15) * values[
            key
        ].norm(), key


@pytest.mark.parametrize("name", [*READ_ONLY, "awq-auto-round-sym", "comfyui-nvfp4", "modelopt-file-nvfp4-swizzled"])
def test_resharding_keeps_every_byte(name, tmp_path):
    assert_same_bytes(quantize(FOREIGN / name, tmp_path / "out", max_shard_size="8KB"), FOREIGN / name)
    assert read(tmp_path / "out").weights == read(FOREIGN / name).weights


def test_a_lone_shard_that_lacks_any_one_tensor_is_read_with_faults(tmp_path):
    for name in NAMES:
        whole, tensors = read(FOREIGN / name), load(FOREIGN / name)
        catalog, weight = whole.reader.catalog, next(weight for weight in whole.weights.values() if weight.scheme)
        for part in filter(None, (weight.data, weight.scale, weight.zero, weight.global_scale, weight.groups)):
            rest = {key: tensor for key, tensor in tensors.items() if key != part.tensor.name}
            reading = read(save(tmp_path, rest, config=catalog.config, metadata=dict(catalog.metadata)))
            assert reading.faults, (name, part.tensor.name)
            assert weight.name not in reading.weights
