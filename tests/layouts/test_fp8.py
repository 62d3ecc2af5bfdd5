"""`quant_method: fp8` and its kin."""

import pytest
import torch

from qconvert import InputError
from tests.layouts.files import (
    E4M3,
    FOREIGN,
    assert_same,
    decode,
    exponents,
    fp4_values,
    fp8,
    load,
    powers,
    problems,
    quantize,
    raw,
    read,
    save,
    scaled,
    scales,
)

PLAIN = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = {**PLAIN, "weight_block_size": [128, 128]}


def test_the_last_block_is_short_and_a_scale_above_one_multiplies(tmp_path):
    tensors = {"a.weight": torch.ones(192, 128).to(E4M3), "a.weight_scale_inv": torch.tensor([[1.0], [100.0]])}
    found = decode(save(tmp_path, tensors, quantization=BLOCKS))["a.weight"]
    assert found[:128].unique().tolist() == [1]
    assert found[128:].unique().tolist() == [100]


@pytest.mark.parametrize("layout", ["fp8", "compressed-tensors"])
def test_ragged_weights_keep_their_shape_under_a_grid_that_is_rounded_up(layout, tmp_path):
    grids = {(576, 256): (5, 2), (130, 130): (2, 2), (1, 7): (1, 1), (0, 128): (0, 1)}
    source = save(tmp_path, {f"layers.{n}.o_proj.weight": scales(*shape).bfloat16() for n, shape in enumerate(grids)})
    output = quantize(source, tmp_path / "out", scheme="fp8-block128", layout=layout)
    stored, found = load(output), decode(output)
    for n, (shape, grid) in enumerate(grids.items()):
        name = f"layers.{n}.o_proj.weight"
        scale = stored[name + ("_scale_inv" if layout == "fp8" else "_scale")]
        assert (stored[name].shape, scale.shape) == (shape, grid)
        assert torch.equal(found[name], scaled(stored[name], scale, 128, 128))


def test_a_scale_is_found_in_any_shard(tmp_path):
    first = {"a.weight": fp8(130, 8), "b.weight_scale_inv": scales(1, 2)}
    third = {"b.weight": fp8(8, 130), "a.weight_scale_inv": scales(2, 1)}
    path = save(tmp_path, first, {"c": scales(3)}, third, quantization=BLOCKS)
    expected = {
        "a.weight": scaled(fp8(130, 8), scales(2, 1), 128, 128),
        "b.weight": scaled(fp8(8, 130), scales(1, 2), 128, 128),
    }
    assert_same(decode(path), {**expected, "c": scales(3)})
    lone = read(path / "model-00001-of-00003.safetensors")
    assert {fault.subject for fault in lone.faults} == {"a.weight_scale_inv", "b.weight"}


@pytest.mark.parametrize(
    ("quantization", "name", "stored", "block"),
    [
        (PLAIN, "weight_scale", scales(), (256, 64)),
        ({**PLAIN, "weight_block_size": None}, "weight_scale_inv", scales(1), (256, 64)),
        (PLAIN, "weight_scale_inv", scales(2, 1), (128, 128)),
        ({**BLOCKS, "scale_fmt": "ue8m0"}, "weight_scale_inv", exponents(2, 1).view(torch.float8_e8m0fnu), (128, 128)),
        ({**PLAIN, "weight_block_size": [32, 32]}, "scale", exponents(8, 2).view(torch.float8_e8m0fnu), (32, 32)),
        ({"quant_method": "mxfp8"}, "weight_scale_inv", exponents(256, 2), (1, 32)),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", scales(256, 1), (1, 64)),
        ({"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}, "qscale_weight", scales().bfloat16(), (256, 64)),
        (
            {"qformat_weight": "fp8_e4m3", "block_size_out": 64, "block_size_in": 16},
            "qscale_weight",
            scales(4, 4),
            (64, 16),
        ),
    ],
    ids=[
        "vllm",
        "transformers",
        "default block",
        "ue8m0",
        "deepseek-v4",
        "mxfp8",
        "fbgemm",
        "mistral",
        "mistral block",
    ],
)
def test_each_dialect_decodes(quantization, name, stored, block, tmp_path):
    documents = {"params.json": {"quantization": quantization}} if "qformat_weight" in quantization else {}
    tensors = {"a.weight": fp8(256, 64), f"a.{name}": stored, "norm.scale": scales(4)}
    path = save(tmp_path, tensors, quantization=None if documents else quantization, documents=documents)
    grid = torch.atleast_2d(powers(stored) if stored.element_size() == 1 else stored)
    assert read(path).layout == "fp8"
    assert_same(decode(path), {"a.weight": scaled(fp8(256, 64), grid, *block), "norm.scale": scales(4)})


def test_fp4_experts_stored_as_int8_are_pairs(tmp_path):
    grid = exponents(8, 2).view(torch.float8_e8m0fnu)
    tensors = {"experts.0.w1.weight": raw(8, 32).view(torch.int8), "experts.0.w1.scale": grid}
    expected = scaled(fp4_values(raw(8, 32)), powers(grid), 1, 32)
    assert_same(decode(save(tmp_path, tensors, quantization=BLOCKS)), {"experts.0.w1.weight": expected})
    assert "expert_dtype is fp8" in problems(
        save(tmp_path, tensors, quantization=BLOCKS, config={"expert_dtype": "fp8"})
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_decode_as_they_lie(transposed, tmp_path):
    tensors, expected = {}, {}
    for last, (rows, columns) in {"gate_up_proj": (96, 32), "down_proj": (32, 48)}.items():
        rows, columns = (columns, rows) if transposed else (rows, columns)
        codes, grid = fp8(3, rows, columns), scales(3, rows // 16, columns // 16)
        tensors |= {f"mlp.experts.{last}": codes, f"mlp.experts.{last}_scale_inv": grid}
        expected[f"mlp.experts.{last}"] = scaled(codes, grid, 16, 16)
    path = save(tmp_path, tensors, quantization={**PLAIN, "weight_block_size": [16, 16]})
    assert {weight.transposed for weight in read(path).weights.values()} == {transposed}
    assert_same(decode(path), expected)


def test_fbgemms_stacks_have_a_scale_for_each_output_whichever_way_it_is_shaped(tmp_path):
    codes = fp8(2, 8, 8)
    tensors = {"e.gate_up_proj": codes, "e.gate_up_proj_scale": scales(2, 8)[:, None], "e.down_proj": codes}
    path = save(
        tmp_path, {**tensors, "e.down_proj_scale": scales(2, 8)[..., None]}, quantization={"quant_method": "fbgemm_fp8"}
    )
    assert_same(decode(path), dict.fromkeys(("e.gate_up_proj", "e.down_proj"), codes.float() * scales(2, 8)[:, None]))


@pytest.mark.parametrize(
    "scale",
    [{}, {"a.weight_scale_inv": scales(1, 2)}, {"a.weight_scale_inv": scales(3, 1)}],
    ids=["missing", "turned", "long"],
)
def test_a_scale_that_is_missing_or_does_not_fit_the_config_is_an_error(scale, tmp_path):
    with pytest.raises(InputError, match=r"^a\.weight_scale_inv"):
        decode(save(tmp_path, {"a.weight": fp8(256, 128), **scale}, quantization=BLOCKS))


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_the_skip_list_matches_as_transformers_does(key, tmp_path):
    from transformers.quantizers.quantizers_utils import should_convert_module

    entries = ["lm_head", "model.layers.1", "model.layers.*.mlp.gate", "o_proj", "visual."]
    reader = read(save(tmp_path, {"a": scales(1)}, quantization={**BLOCKS, key: entries})).reader
    leaves = ("mlp.gate", "mlp.gate_proj", "self_attn.o_proj")
    for module in ("lm_head", "visual.fc", *(f"model.layers.{n}.{leaf}" for n in (1, 11) for leaf in leaves)):
        assert reader.declares(module) == should_convert_module(module, entries), module


def test_verify_reports_a_config_that_vllm_refuses(tmp_path):
    tensors = {"a.weight": fp8(256, 8), "a.weight_scale_inv": scales(2, 1)}
    found = problems(save(tmp_path, tensors, quantization={"quant_method": "fp8"}))
    assert "lacks activation_scheme" in found
    assert "lacks weight_block_size" in found


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-block128", "fp8-group128", "mxfp8"])
def test_transformers_loads_our_output_with_the_values_that_we_decode(scheme, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=16, num_hidden_layers=1, hidden_size=128, intermediate_size=256, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    output = quantize(tmp_path / "dense", tmp_path / "out", scheme=scheme, layout="fp8")
    model, report = AutoModelForCausalLM.from_pretrained(output, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    assert sum(weight.scheme_name == scheme for weight in read(output).weights.values()) == 7
    for name, values in decode(output).items():
        assert torch.equal(model.get_parameter(name), values.bfloat16()), name


def test_schemes_that_the_layout_lacks_are_refused(tmp_path):
    with pytest.raises(InputError, match="nvfp4 is not that"):
        quantize(FOREIGN / "dense-llama", tmp_path / "out", scheme="nvfp4", layout="fp8")
