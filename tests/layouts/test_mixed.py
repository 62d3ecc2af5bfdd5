"""Checkpoints in which some weights follow another convention than the config's."""

import json

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert import InputError
from tests.layouts.files import (
    E4M3,
    assert_same,
    assert_same_bytes,
    decode,
    exponents,
    fp4_values,
    fp8,
    parts,
    powers,
    quantize,
    raw,
    read,
    save,
    scaled,
    scales,
)

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
HOSTS = [
    *("llmcompressor-nvfp4", "llmcompressor-int8", "llmcompressor-fp8-row", "modelopt-nvfp4", "modelopt-mixed"),
    *("quark-mxfp4-weight-only", "gptq-v1-sym", "awq", "auto-round-mixed", "auto-round-mxfp8"),
]
LINEAR = "layers.0.o_proj"


def guests():
    """A draft layer and tables in five conventions, and their values."""
    codes, small, integers = fp8(256, 384), fp8(24, 64), raw(24, 64).view(torch.int8)
    grid, draft = scales(24, 4).to(E4M3), "mtp.layers.0.mlp.up_proj.weight"
    tensors = {draft: codes, f"{draft}_scale_inv": scales(2, 3)}
    values = {draft: scaled(codes, scales(2, 3), 128, 128)}
    tensors |= {"row_embed.weight": integers, "row_embed.weight_scale": scales(24, 1)}
    values["row_embed.weight"] = integers * scales(24, 1)
    tensors |= {"mx_embed.weight": small, "mx_embed.scale": exponents(24, 2)}
    values["mx_embed.weight"] = scaled(small, powers(exponents(24, 2)), 1, 32)
    tensors |= {"fp8_table.weight_scale": scales(1), "fp4_table.weight_scale_2": torch.tensor(0.25)}
    for n in range(3):
        tensors[f"fp8_table.shard_{n}.weight"] = fp8(90 + n, 64)
        values[f"fp8_table.shard_{n}.weight"] = fp8(90 + n, 64).float() * scales(1)
        tensors |= {f"fp4_table.{n}.weight": raw(24, 32), f"fp4_table.{n}.weight_scale": grid}
        values[f"fp4_table.{n}.weight"] = scaled(fp4_values(raw(24, 32)), grid, 1, 16) / 4
    return tensors, values


def findings(path, severity):
    found = qconvert.verify(path, device="cpu")["findings"]
    return [f"{each['subject']}: {each['problem']}" for each in found if each["severity"] == severity]


@pytest.mark.parametrize("host", HOSTS)
def test_draft_layers_and_tables_decode_by_their_own_tensors_under_any_config(host, tmp_path):
    (own, config), (tensors, values) = parts(host), guests()
    for key in config.keys() & {"ignore", "exclude"}:
        config[key] = [*config[key], "mtp.layers.0.mlp.up_proj"]
    path = save(tmp_path, own | tensors, quantization=config)
    found = {name: tensor.float() for name, tensor in decode(path).items()}
    assert_same(found, decode(save(tmp_path, own, quantization=config)) | values)
    assert not findings(path, "error")
    assert any("the config does not describe" in warning for warning in findings(path, "warning"))


@pytest.mark.parametrize("quantization", [BLOCKS, None])
def test_resharding_stores_a_scale_that_pieces_share_once(quantization, tmp_path):
    tensors, values = guests()
    source = save(tmp_path, tensors, quantization=quantization)
    output = quantize(source, tmp_path / "out", max_shard_size="11KB")
    assert len(list(output.glob("*.safetensors"))) > 3
    assert_same_bytes(output, source)
    assert_same(decode(output), values)


@pytest.mark.parametrize(
    ("name", "scale", "block"),
    [
        ("weight_scale", scales(), (256, 256)),
        ("weight_scale", scales(256), (1, 256)),
        ("weight_scale_inv", scales(256, 1), (1, 256)),
        ("weight_scale_inv", scales(256, 2), (1, 128)),
    ],
    ids=["tensor", "vector", "row", "group"],
)
def test_a_linear_layer_that_contradicts_its_config_decodes_but_fails_verify(name, scale, block, tmp_path):
    path = save(tmp_path, {f"{LINEAR}.weight": fp8(256, 256), f"{LINEAR}.{name}": scale}, quantization=BLOCKS)
    grid = scale.reshape(256 // block[0], -1)
    assert_same(decode(path), {f"{LINEAR}.weight": scaled(fp8(256, 256), grid, *block)})
    (error,) = findings(path, "error")
    assert error.startswith(f"{LINEAR}.{name}: its shape")


def test_a_conversion_warns_of_a_weight_that_contradicts_its_config(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    save_file(
        {f"{LINEAR}.weight": fp8(256, 256), f"{LINEAR}.weight_scale_inv": scales(256, 1)}, source / "model.safetensors"
    )
    (source / "config.json").write_text(json.dumps({"quantization_config": BLOCKS}))
    found = qconvert.dequantize(source, dry_run=True)["findings"]
    assert [(each["code"], each["subject"], each["severity"]) for each in found] == [
        ("mixed-conventions", LINEAR, "warning")
    ]


def test_an_fp8_linear_layer_among_gptq_ones_fails_verify(tmp_path):
    tensors, config = parts("gptq-v1-sym")
    tensors |= {f"{LINEAR}.weight": fp8(8, 16), f"{LINEAR}.weight_scale": scales()}
    (error,) = findings(save(tmp_path, tensors, quantization=config), "error")
    assert error.startswith(f"{LINEAR}.weight: it is stored as fp8-tensor")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"weight": fp8(192, 192), "weight_scale": scales(2, 2)}, r"weight_scale: .*Pass --block-size"),
        ({"weight": fp8(33, 33), "weight_scale": scales(11, 11)}, "weight.*belongs to none"),
        ({"weight": raw(8, 16), "weight_scale": scales(8, 1)}, "weight.*(belongs to none|integer codes)"),
        ({"weight": raw(8, 16), "weight_scale": scales(8, 2).to(E4M3)}, "weight_scale_2: .*missing"),
        ({"0.weight": fp8(8, 16), "1.weight": fp8(8, 16), "weight_scale": scales(16)}, "weight.*belongs to none"),
    ],
    ids=["several blocks fit", "odd blocks", "bytes of any width", "no global scale", "pieces under a vector"],
)
def test_what_its_own_tensors_leave_open_is_refused_by_name(tensors, cause, tmp_path):
    own, config = parts("awq")
    path = save(tmp_path, own | {f"embed.{last}": tensor for last, tensor in tensors.items()}, quantization=config)
    with pytest.raises(InputError, match=rf"^embed\..*{cause}"):
        decode(path)


@pytest.mark.parametrize("algorithm", ["FP8_PB_WO", "FP8_BLOCK_SCALES"])
def test_modelopt_takes_deepseeks_name_for_blocks_of_the_size_that_it_states(algorithm, tmp_path):
    layers = {"layers.0": {"quant_algo": algorithm, "group_size": 64}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    tensors = {f"{LINEAR}.weight": fp8(100, 128), f"{LINEAR}.weight_scale_inv": scales(2, 2)}
    path = save(tmp_path, tensors, quantization=config)
    assert_same(decode(path), {f"{LINEAR}.weight": scaled(fp8(100, 128), scales(2, 2), 64, 64)})
    assert not findings(path, "error")


def test_modelopts_int8_blocks_are_groups_along_a_row(tmp_path):
    codes, config = raw(8, 64).view(torch.int8), {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO"}
    tensors = {f"{LINEAR}.weight": codes, f"{LINEAR}.weight_scale": scales(8, 4)}
    path = save(tmp_path, tensors, quantization=config | {"group_size": 16})
    assert_same(decode(path), {f"{LINEAR}.weight": scaled(codes, scales(8, 4), 1, 16)})
    assert read(path).weights[f"{LINEAR}.weight"].scheme_name == "int8-group16"


def test_a_draft_layers_stacked_experts_and_a_table_with_no_scale(tmp_path):
    (own, config), stack = parts("gptq-v1-sym"), "mtp.layers.0.mlp.experts.down_proj"
    tensors = {stack: fp8(3, 256, 128), f"{stack}_scale_inv": scales(3, 2, 1), "embed.weight": fp8(8, 16)}
    path = save(tmp_path, own | tensors, quantization=config)
    with pytest.raises(InputError, match=r"^embed\.weight"):
        decode(path)
    found = decode(path, unscaled=True)
    assert torch.equal(found[stack], scaled(fp8(3, 256, 128), scales(3, 2, 1), 128, 128))
    assert torch.equal(found["embed.weight"], fp8(8, 16).float())
