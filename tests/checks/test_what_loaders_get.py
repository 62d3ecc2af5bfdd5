"""Flaws that qconvert can read past. They fail `verify` exactly when transformers would get another model, or none."""

import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from tests.checkpoints import DOWN, INDEX, TINY_LLAMA, codes_of, editing, editing_json, load, normal, save_folder

WEIGHT = f"{DOWN}.weight"


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(TINY_LLAMA, tmp_path / "release")


def loads_as_the_source(folder):
    found, wanted = (transformers.LlamaForCausalLM.from_pretrained(each).state_dict() for each in (folder, TINY_LLAMA))
    return all(torch.equal(found[name], tensor) for name, tensor in wanted.items())


def test_shards_with_no_index_fail_and_can_still_be_converted(release, tmp_path):
    (release / INDEX).unlink()
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        loads_as_the_source(release)
    assert codes_of(qconvert.verify(release)) == {"no-index"}
    assert qconvert.quantize(release, "fp8-token", output=tmp_path / "out")["passed"]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_second_copy_of_a_tensor_fails_if_it_differs(release, factor):
    first, last = sorted(release.glob("*.safetensors"))
    assert WEIGHT in load_file(first)
    save_file(load(last) | {WEIGHT: load(first)[WEIGHT] * factor}, last, {"format": "pt"})
    assert loads_as_the_source(release) == (factor == 1)
    assert codes_of(qconvert.verify(release)) == (set() if factor == 1 else {"duplicate-tensor"})


@pytest.mark.parametrize("is_draft", [False, True])
def test_a_file_outside_the_index_fails_if_the_model_needs_it(release, is_draft):
    moved = {"mtp.fc.weight": normal(128, 256)}
    if not is_draft:
        with editing(release) as tensors:
            moved = {WEIGHT: tensors.pop(WEIGHT)}
    save_file(moved, release / "mtp.safetensors", {"format": "pt"})
    record = qconvert.verify(release)
    assert [finding["code"] for finding in record["findings"]] == ["unindexed-file"]
    assert record["passed"] == loads_as_the_source(release) == is_draft


@pytest.mark.parametrize("factor", [1, -1])
def test_a_stored_head_of_a_tied_model_is_held_to_the_sources_embedding(release, factor):
    with editing(release) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor
    assert loads_as_the_source(release) == (factor == 1)
    codes = {finding["code"] for finding in qconvert.verify(release, TINY_LLAMA)["findings"]}
    assert codes == (set() if factor == 1 else {"copy-differs"})


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("model.layers.0.mlp.experts.down_proj", False),
        ("model.layers.0.mlp.experts.down_proj_bias", False),
        (f"{DOWN}.bias", False),
        ("model.layers.0.attn.bias", True),
        ("lm_head.bias", True),
    ],
)
def test_infinity_passes_only_where_it_may_be_a_mask(tmp_path, name, passes):
    experts = "model.layers.0.mlp.experts"
    tensors = {f"{experts}.gate_up_proj": normal(2, 32, 16), f"{experts}.down_proj": normal(2, 16, 16)}
    tensors |= {WEIGHT: normal(16, 16), "lm_head.weight": normal(16, 16)}
    tensors.setdefault(name, normal(16)).view(-1)[3] = -math.inf
    record = qconvert.verify(save_folder(tmp_path, [tensors], {"model_type": "own"}))
    assert {finding["code"] for finding in record["findings"]} == {"non-finite"} and record["passed"] == passes


@pytest.mark.parametrize(("scales", "passes"), [("", False), ("k", False), ("kv", True)])
def test_a_static_kv_cache_needs_its_scales(tmp_path, scales, passes):
    out = tmp_path / "out"
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=out)
    with editing(out) as tensors, editing_json(out / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
        tensors |= {f"model.layers.{n}.self_attn.{each}_scale": torch.ones(1) for n in range(3) for each in scales}
    assert codes_of(qconvert.verify(out)) == (set() if passes else {"bad-config"})
    assert qconvert.verify(max(out.glob("*.safetensors")))["passed"]  # one shard need not have any


@pytest.mark.parametrize("scaled_layers", [2, 3])
def test_layers_that_share_a_kv_cache_need_its_scales_too(tmp_path, scaled_layers):
    out = tmp_path / "out"
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=out)
    with editing(out) as tensors, editing_json(out / "config.json") as config:
        config["num_kv_shared_layers"] = 1
        config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
        for number in range(scaled_layers):
            tensors |= {f"model.layers.{number}.self_attn.{each}_scale": torch.ones(1) for each in "kv"}
    for shard in out.glob("*.safetensors"):  # as another tool's, with no stamp that says whether it has such scales
        save_file(load(shard), shard, {"format": "pt"})
    assert codes_of(qconvert.verify(out)) == (set() if scaled_layers == 3 else {"missing-part"})
