"""ComfyUI's markers, nibble order and swizzle."""

import json

import pytest
import torch
from safetensors import safe_open

from qconvert import InputError
from tests.layouts.files import (
    E4M3,
    FOREIGN,
    assert_same,
    decode,
    fp8,
    load,
    marker,
    problems,
    quantize,
    read,
    save,
    scales,
)

ONES = {
    "weight": torch.full((128, 32), 0x21, dtype=torch.uint8),
    "weight_scale": torch.ones(128, 4).to(E4M3),
    "weight_scale_2": torch.tensor(1.0),
}


def header(layer, entry):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {layer: entry}})}


@pytest.mark.parametrize(
    ("marked", "metadata", "pair"),
    [
        (None, None, [0.5, 1.0]),
        ("nvfp4", None, [1.0, 0.5]),
        (None, header("model.diffusion_model.a", {"format": "nvfp4"}), [1.0, 0.5]),
        (None, header("a", "nvfp4"), [1.0, 0.5]),
        ("mxfp8", header("model.diffusion_model.a", {"format": "nvfp4"}), [1.0, 0.5]),
    ],
    ids=["unmarked", "tensor", "header", "header without the prefix", "the header overrides"],
)
def test_only_a_marker_puts_the_high_nibble_first(marked, metadata, pair, tmp_path):
    parts = {**ONES, **({"comfy_quant": marker(format=marked)} if marked else {})}
    path = save(
        tmp_path, {f"model.diffusion_model.a.{key}": tensor for key, tensor in parts.items()}, metadata=metadata
    )
    assert_same(decode(path), {"model.diffusion_model.a.weight": torch.tensor(pair).repeat(128, 32)})


@pytest.mark.parametrize(
    ("entry", "shape", "block"),
    [
        ({"format": "float8_e4m3fn_rowwise"}, (32,), (1, 32)),
        ({"format": "float8_e4m3fn_blockwise", "params": {"group_size": 16}}, (2, 2), (16, 16)),
        ({"format": "float8_e4m3fn"}, (32, 4, 1), (1, 8)),
    ],
)
def test_variants_take_their_block_from_the_marker(entry, shape, block, tmp_path):
    path = save(tmp_path, {"a.weight": fp8(32, 32), "a.weight_scale": scales(*shape), "a.comfy_quant": marker(**entry)})
    assert read(path).whole().weights["a.weight"].scheme.block_shape(32, 32) == block


def test_a_scaled_layer_with_no_marker_is_reported_and_nvfp4_is_not_guessed(tmp_path):
    marked = {"a.weight": fp8(4, 4), "a.weight_scale": scales(), "a.comfy_quant": marker(format="float8_e4m3fn")}
    assert "b.weight: it has a scale, but no marker" in problems(
        save(tmp_path, {**marked, "b.weight": fp8(4, 4), "b.weight_scale": scales()})
    )
    with pytest.raises(InputError, match=r"b\.weight: it has no marker"):
        decode(save(tmp_path, {**marked, **{f"b.{key}": tensor for key, tensor in ONES.items()}}))


@pytest.mark.parametrize("name", ["fp8", "int8", "nvfp4", "mxfp8"])
def test_our_tensors_are_those_that_convert_to_quant_writes_for_the_same_codes(name, tmp_path):
    theirs = {key: tensor for key, tensor in load(FOREIGN / f"comfyui-{name}").items() if ".proj." in key}
    source = save(tmp_path, theirs)
    scheme = read(source).weights["blocks.0.proj.weight"].scheme_name
    there = quantize(
        source,
        tmp_path / "there",
        scheme=scheme,
        layout="compressed-tensors",
        scale_dtype="float32" if name in ("fp8", "int8") else None,
    )
    ours = load(quantize(there, tmp_path / "back", scheme=scheme, layout="comfyui"))
    assert ours.keys() == theirs.keys()
    for key in ("blocks.0.proj.weight", "blocks.0.proj.weight_scale"):
        assert ours[key].shape == theirs[key].shape
        assert torch.equal(ours[key].flatten().view(torch.uint8), theirs[key].flatten().view(torch.uint8))


def test_each_shard_lists_its_own_layers_as_their_markers_do(tmp_path):
    shards = [{f"blocks.{n}.attn.o_proj.weight": scales(32, 32).bfloat16()} for n in range(2)]
    output = quantize(save(tmp_path, *shards), tmp_path / "out", scheme="fp8-tensor", layout="comfyui")
    entry = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    for n, path in enumerate(sorted(output.glob("*.safetensors"))):
        with safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["_quantization_metadata"])["layers"] == {f"blocks.{n}.attn.o_proj": entry}
            assert json.loads(bytes(file.get_tensor(f"blocks.{n}.attn.o_proj.comfy_quant"))) == entry
    assert len(decode(output)) == 2
