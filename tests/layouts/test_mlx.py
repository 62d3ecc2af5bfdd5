"""MLX's own files against its own decoder, and ours in mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx_lm import utils

import qconvert
from qconvert.schemes.scheme import MLX_SCHEMES
from tests.checkpoints import codes_of, editing, editing_json, normal, shard_bytes
from tests.layouts.files import decode, load, quantize, read, save
from tests.sweeps import IS_WHOLE, sample
from tools.conformance import mlx_probe

SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.06}
MODELS = {
    "Llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    "GPTNeoX": {},  # mlx-lm renames all its tensors
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_key_value_heads": 2},
    "Mixtral": {"num_local_experts": 2, "num_key_value_heads": 2},
}
MODES = [("affine", bits, size) for bits, size in ((2, 32), (3, 64), (4, 64), (5, 32), (6, 128), (8, 64))]
MODES += [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, settings in MODELS.items():
        torch.manual_seed(0)
        config = getattr(transformers, f"{name}Config")(**SIZES, **settings)
        getattr(transformers, f"{name}ForCausalLM")(config).bfloat16().save_pretrained(folder / name)
    return folder


def to_torch(array):
    if array.dtype == mx.bfloat16:
        return torch.from_numpy(np.array(array.astype(mx.float32))).bfloat16()
    return torch.from_numpy(np.array(array))


def error_in_mlx(folder, source):
    """Of mlx-lm's logits, against transformers' for the source."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    wanted = model(torch.tensor(mlx_probe.TOKENS.tolist())).logits.detach().flatten(0, 1).numpy()
    return mlx_probe.output_error(wanted, mlx_probe.logits_of(folder))


@sample(9)
@pytest.mark.parametrize(("mode", "bits", "size"), MODES)
@pytest.mark.parametrize("shape", [(37, 256), (3, 5, 128)])
def test_every_mode_decodes_as_mlx_does(tmp_path, mode, bits, size, shape):
    parts = mx.quantize(mx.array(normal(*shape, dtype=torch.float32).numpy() * 9).astype(mx.float16), size, bits, mode)
    tensors = {f"a.{last}": to_torch(part) for last, part in zip(("weight", "scales", "biases"), parts, strict=False)}
    section = {"group_size": 64, "bits": 4, "a": {"group_size": size, "bits": bits, "mode": mode}}
    wide = [parts[0], *(part.astype(mx.float32) if mode == "affine" else part for part in parts[1:])]
    expected = mx.dequantize(*wide, group_size=size, bits=bits, mode=mode, dtype=mx.float32)
    assert torch.equal(
        decode(save(tmp_path, tensors, config={"quantization": section}))["a.weight"], to_torch(expected)
    )


@sample(scheme=["int4-group64", "nvfp4"])
@pytest.mark.parametrize("scheme", ["int4-group64", "int5-group32-affine", "nvfp4", "mxfp4", "mxfp8"])
def test_mlx_lm_computes_with_the_values_that_we_verified(sources, tmp_path, scheme):
    record = qconvert.quantize(sources / "Llama", scheme, target="mlx", output=tmp_path / "out")
    assert record["passed"] and record["summary"]["quantized_share"] > 0.99
    assert qconvert.verify(tmp_path / "out", sources / "Llama", target="mlx")["passed"]
    assert qconvert.dequantize(tmp_path / "out", dtype="float32", output=tmp_path / "twin")["passed"]
    assert error_in_mlx(tmp_path / "out", tmp_path / "twin") < 1e-3


@sample(2)
@pytest.mark.parametrize("name", MODELS)
def test_a_config_that_transformers_5_wrote_gives_the_same_model_in_mlx_lm(sources, tmp_path, name):
    assert not qconvert.verify(sources / name, target="mlx")["passed"]
    quantize(sources / name, tmp_path / "out", scheme="int8-group32-affine", target="mlx")
    assert error_in_mlx(tmp_path / "out", sources / name) < 0.05


def test_a_layers_own_scheme_is_listed_under_mlx_lms_name_for_it(sources, tmp_path):
    rules = {"*.1.mlp.dense_4h_to_h": "int6-group32-affine"}
    out = quantize(sources / "GPTNeoX", tmp_path / "out", scheme="int4-group64", layout="mlx", set=rules)
    section = json.loads((out / "config.json").read_text())["quantization"]
    assert section["model.h.1.mlp.dense_4h_to_h"] == {"group_size": 32, "bits": 6, "mode": "affine"}
    assert [layer.mlp.dense_4h_to_h.bits for layer in utils.load_model(out)[0].layers] == [4, 6]


@sample(name=["GPTNeoX", "Qwen3Moe"])
@pytest.mark.parametrize("name", MODELS)
def test_mlx_lms_own_mixed_conversion_is_verified_and_decoded(sources, tmp_path, name):
    quantize(sources / name, tmp_path / "ours", scheme="int4-group64", layout="mlx")
    source = save(tmp_path, load(sources / name), config=json.loads((tmp_path / "ours/config.json").read_text()))
    with editing_json(source / "config.json") as config:
        del config["quantization"], config["quantization_config"]

    def mixed(path, _):
        return {"group_size": 32, "bits": 6} if path.endswith(("v_proj", "down_proj")) else True

    theirs = mlx_probe.convert(source, tmp_path / "theirs", quant_predicate=mixed)
    record = qconvert.verify(theirs, source)
    assert record["passed"] and 0.02 < record["summary"]["relative_error"] < 0.1, record["findings"]
    record = qconvert.dequantize(theirs, dtype="float32", output=tmp_path / "twin")
    assert record["passed"] and mlx_probe.distance(theirs, tmp_path / "twin") < 1e-3
    is_restored = name != "GPTNeoX"
    assert (load(tmp_path / "twin").keys() == load(source).keys()) == is_restored == record["loads"][0]["loads"]
    with editing(theirs) as tensors:
        tensors[max(key for key in tensors if key.endswith(".biases"))] *= 2
    assert "max-error" in codes_of(qconvert.verify(theirs, source))


@sample(3)
@pytest.mark.parametrize(("scheme", "limit"), [("int4-group32", 0), ("int4-group64-asym", 0.01), ("mxfp4", 0)])
@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_codes_from_another_layout_are_kept(sources, tmp_path, name, scheme, limit):
    other = quantize(sources / name, tmp_path / "other", scheme=scheme)
    record = qconvert.quantize(other, layout="mlx", output=tmp_path / "out")
    assert record["passed"] and record["summary"]["max_relative_error"] <= limit
    assert error_in_mlx(tmp_path / "out", sources / name) < 0.6


def test_the_search_a_budget_and_gptq_each_give_a_closer_model(sources, tmp_path):
    source, errors = sources / "Llama", {}
    gptq = {"method": "gptq", "tokens": 1024 if IS_WHOLE else 256}
    for label, options in {
        "max": {"scale_rule": "max"},
        "search": {},
        "budget": {"budget": 7},
        "gptq": gptq,
    }.items():
        record = qconvert.quantize(source, "int4-group64", target="mlx", output=tmp_path / label, **options)
        assert record["passed"] and qconvert.verify(tmp_path / label, source)["passed"]
        errors[label] = error_in_mlx(tmp_path / label, source)
    assert record["summary"]["method"]["weights"] == 15  # with the head
    assert max(errors["search"], errors["budget"], errors["gptq"]) < errors["max"]
    assert {w.scheme_name for w in read(tmp_path / "budget").weights.quantized} == {
        f"int{n}-group64-affine" for n in "48"
    }


def test_gptq_reaches_experts_that_are_stacked_on_the_way(sources, tmp_path):
    options = {"target": "mlx", "method": "gptq", "tokens": 128, "output": tmp_path / "out"}
    record = qconvert.quantize(sources / "Qwen3Moe", "int4-group64", **options)
    stacks = [row for row in record["tensors"] if "switch_mlp" in row["name"]]
    assert record["passed"] and len(stacks) == 6 and all(row["output_error"] for row in stacks)


def test_bytes_do_not_depend_on_the_backend(sources, tmp_path):
    options = {"target": "mlx", "scale_rule": "search"}
    for device in ("cpu", "reference"):
        qconvert.quantize(sources / "Qwen3Moe", "int4-group64", device=device, output=tmp_path / device, **options)
    assert shard_bytes(tmp_path / "cpu") == shard_bytes(tmp_path / "reference")


def test_a_stored_copy_of_a_tied_head_is_left_out(sources, tmp_path):
    tensors, config = load(sources / "Llama"), json.loads((sources / "Llama/config.json").read_text())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    source = save(tmp_path, tensors, config=config | {"tie_word_embeddings": True})
    out = quantize(source, tmp_path / "out", scheme="int8-group128", target="mlx")
    assert "lm_head.weight" not in load(out) and qconvert.verify(out, source)["passed"]
    assert error_in_mlx(out, source) < 0.05


def test_verify_runs_it_in_mlx_lm(sources, tmp_path):
    out = quantize(sources / "Llama", tmp_path / "out", scheme="int8-group128", target="mlx")
    engine = qconvert.verify(out, sources / "Llama", run="mlx")["summary"]["engine"]
    assert engine["passed"] and engine["output_error"] < 0.06
    with editing(out) as tensors:
        del tensors["model.norm.weight"]
    assert "run-missing" in codes_of(qconvert.verify(out, run="mlx"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "fp8-token", "target": "mlx"}, "MLX has no fp8-token"),
        ({"scheme": next(iter(MLX_SCHEMES)), "layout": "compressed-tensors"}, "only --layout mlx holds"),
        ({"scheme": "int4-group64", "target": ["mlx", "vllm"]}, "--target vllm is not met"),
    ],
)
def test_what_mlx_cannot_hold_or_run_is_refused(sources, options, words):
    with pytest.raises(qconvert.InputError, match=words):
        qconvert.quantize(sources / "Llama", dry_run=True, **options)


def test_an_unknown_mode_and_a_global_scale_are_refused_by_name(tmp_path):
    tensors = {"a.weight": torch.ones(4, 8, dtype=torch.uint32), "a.scales": torch.ones(4, 4, dtype=torch.uint8)}
    for mode, more, words in (("int9", {}, "mode int9"), ("nvfp4", {"a.global_scale": torch.ones(1)}, "global scale")):
        folder = save(tmp_path, tensors | more, config={"quantization": {"group_size": 16, "bits": 4, "mode": mode}})
        with pytest.raises(qconvert.InputError, match=words):
            qconvert.dequantize(folder)
