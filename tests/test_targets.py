import json

import pytest
import torch

import qconvert
from benchmarks.architectures import try_model
from benchmarks.tiny_models import save_tiny
from qconvert.checkpoint.header import Tensor
from qconvert.layouts.base import Circumstances
from qconvert.layouts.registry import READERS, WRITERS
from qconvert.layouts.weight import dense
from qconvert.models.model import Model
from qconvert.schemes.formats import BF16
from qconvert.schemes.scheme import SCHEMES
from qconvert.targets import ENGINES, verdicts
from qconvert.targets.table import QUANTIZED, TABLE

CT = "compressed-tensors"


def judge(scheme, layout=CT, *, model_type="llama", width=1024, keys=256, inner=2816, activations=None, ranks=1):
    """The verdicts, by engine, on one layer of a model, with experts if its type has them."""
    mlp = "model.layers.0.mlp" + (".experts.0" if "moe" in model_type else "")
    shapes = {f"model.layers.0.self_attn.{leaf}_proj": (keys if leaf in "kv" else width, width) for leaf in "qkvo"}
    shapes |= {f"{mlp}.gate_proj": (inner, width), f"{mlp}.up_proj": (inner, width), f"{mlp}.down_proj": (width, inner)}
    config = {"model_type": model_type, "num_attention_heads": width // 64, "num_key_value_heads": keys // 64}
    model = Model(config | {"hidden_size": width}, {f"{module}.weight": shape for module, shape in shapes.items()})
    scheme = SCHEMES[scheme]
    writer = WRITERS[layout](Circumstances(model, activations, scheme.is_ragged(width), "moe" in model_type))
    weights = [writer.weight(module, shape, scheme, scheme.scale_format or BF16) for module, shape in shapes.items()]
    return {verdict.engine: verdict for verdict in verdicts(layout, weights, model, ranks)}


@pytest.mark.parametrize("scheme", ["int8-row", "fp8-tensor", "fp8-token", "fp8-block128", "nvfp4", "int4-group128"])
def test_the_usual_schemes_load_in_transformers_and_vllm(scheme):
    assert [verdict.loads for verdict in judge(scheme).values()] == [True, True, False]


@pytest.mark.parametrize(
    ("scheme", "options", "way_out"),
    [
        ("fp8-group128", {}, "fp8-block128"),
        ("fp8-group128", {"layout": "fp8"}, "fp8-block128"),
        ("fp8-group128", {"width": 576, "keys": 192}, "fp8-block128"),
        ("fp8-block128", {"width": 576, "keys": 192}, "fp8-token"),
        ("fp8-block128", {"keys": 64}, "k_proj"),
        ("fp8-e5m2-token", {}, "e5m2"),
        ("fp8-tensor", {"layout": "fp8"}, "--layout compressed-tensors"),
        ("fp8-token", {"model_type": "qwen3_moe", "activations": "none"}, "--activations dynamic"),
        ("fp8-block128", {"ranks": 4}, "4 ways"),
        ("int4-group128", {"ranks": 4}, "down_proj"),
        ("fp8-token", {"ranks": 3}, "3 ways"),
    ],
)
def test_what_vllm_cannot_load_comes_with_the_way_out(scheme, options, way_out):
    verdict = judge(scheme, **options)["vllm"]
    assert verdict.loads is False
    assert way_out in verdict.reason
    assert verdict.evidence.startswith("read in vLLM")


@pytest.mark.parametrize(
    ("scheme", "ranks"), [("fp8-block128", 2), ("int4-group64", 4), ("nvfp4", 8), ("fp8-token", 16)]
)
def test_a_split_between_blocks_is_fine(scheme, ranks):
    assert judge(scheme, ranks=ranks)["vllm"].loads is True


def test_comfyui_takes_its_own_layout_only():
    assert [verdict.loads for verdict in judge("nvfp4", "comfyui").values()] == [False, False, True]


def test_every_layout_that_we_read_has_an_entry_for_each_engine():
    assert {reader.name for reader in READERS} <= set(QUANTIZED)
    assert all(set(QUANTIZED) <= engine.layouts.keys() for engine in TABLE.values())


def test_every_entry_says_whether_it_was_run_or_read_in_one_short_sentence():
    for engine in TABLE.values():
        entries = [(rule.reason, rule.evidence) for rule in (*engine.weights, *engine.models)]
        for reason, evidence in entries + [entry[1:] for entry in engine.layouts.values()]:
            assert evidence.startswith(("ran with ", "read in "))
            assert reason.endswith(".")
            assert len(reason) <= 110


def test_a_dense_file_with_no_config_is_no_model_to_load():
    found = verdicts("dense", [dense(Tensor("a.weight", "BF16", (2, 2)))], Model({}, {"a.weight": (2, 2)}))
    assert [(verdict.engine, verdict.loads) for verdict in found] == list(
        zip(ENGINES, (False, False, None), strict=True)
    )


@pytest.mark.parametrize(
    ("model_type", "scheme", "options", "loads"),
    [
        ("llama", "fp8-e5m2-token", {}, True),
        ("llama", "int4-group32-asym", {}, True),
        ("llama", "mxfp8", {}, True),
        ("llama", "fp8-tensor", {"layout": "fp8"}, True),
        ("llama", "fp8-token", {"layout": "modelopt"}, False),
        ("llama", "nvfp4", {"set": {"*down_proj": "fp8-e5m2-token"}}, False),
        ("llama", "nvfp4", {"set": {"*down_proj": "fp8-token", "lm_head": "int8-row"}}, True),
        ("qwen3_moe", "mxfp4", {}, True),
        ("qwen3_moe", "fp8-token", {"set": {"*experts*": "int4-group32"}}, True),
        ("qwen3_moe", "int4-group32", {"set": {"*experts*": "fp8-token"}}, True),
        ("qwen3_moe", "fp8-block128", {"layout": CT}, False),
        ("qwen3_moe", "int8-row", {"activations": "dynamic"}, False),
        ("qwen3_moe", "int4-group32-asym", {}, False),
        ("qwen3_moe", "int4-group32", {"skip": ["*experts*"]}, False),
        ("qwen3_moe", "fp8-token", {"skip": ["*experts*"]}, True),
        ("llama4_text", "fp8-token", {"skip": ["*experts*"]}, False),
        ("gpt_oss", "nvfp4", {"skip": ["*experts*"]}, True),
        ("llava", "nvfp4", {"set": {"*down_proj": "fp8-token"}}, True),
        ("t5", "nvfp4", {"set": {"*.wo": "fp8-token"}}, False),
    ],
)
def test_transformers_does_what_the_table_says(model_type, scheme, options, loads):
    (outcome,) = try_model(model_type, [scheme], **options)
    assert (outcome.verdict, not outcome.problem) == (loads, loads), outcome.problem
    assert outcome.layout != "refused"


@pytest.mark.parametrize(("dtype", "scheme"), [(torch.float32, "nvfp4"), (torch.float16, "mxfp8")])
def test_a_model_that_is_not_bf16_runs_in_the_schemes_that_decode_to_bf16(dtype, scheme, tmp_path):
    (outcome,) = try_model(str(save_tiny("llama", tmp_path, dtype)), [scheme])
    assert (outcome.verdict, outcome.problem) == (True, "")


def test_a_target_that_is_not_met_is_refused_before_anything_is_written(tmp_path):
    source = save_tiny("llama", tmp_path / "source")
    with pytest.raises(qconvert.InputError, match="fp8-block128"):
        qconvert.quantize(source, "fp8-group128", output=tmp_path / "out", target=["vllm"])
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_block_fp8_experts_get_the_layout_that_both_engines_load(tmp_path):
    source = save_tiny("qwen3_moe", tmp_path / "source")
    record = qconvert.quantize(source, "fp8-block128", output=tmp_path / "out", device="cpu")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    assert [entry["loads"] for entry in record["loads"]] == [True, True, False]


def test_a_lone_shard_gets_its_models_layout_but_loads_in_no_engine(tmp_path):
    file = save_tiny("qwen3_moe", tmp_path / "source") / "model.safetensors"
    record = qconvert.quantize(file, "fp8-block128", dry_run=True)
    assert record["summary"]["layout"] == "fp8"
    for entry in record["loads"][:2] + qconvert.verify(file, device="cpu")["loads"][:2]:
        assert entry["loads"] is False and "whole model folder" in entry["reason"]
