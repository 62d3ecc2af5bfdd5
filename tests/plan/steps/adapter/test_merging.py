"""Merging, held to PEFT's `merge_and_unload` where that is right. `test_fine_tunes.py` has the other cases."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from benchmarks import checkpoints
from qconvert import InputError
from qconvert.backends.base import Backend
from qconvert.runtime.tiles import merging
from tests import adapters
from tests.checkpoints import TINY_LLAMA, codes_of, editing_json, load, relative_error, shard_bytes
from tests.sweeps import sample
from tools.tiny_models import save_tiny

ALL, WEIGHTS = {"target_modules": "all-linear"}, "adapter_model.safetensors"
CASES = {
    "plain": ("untied", ALL),
    "rslora": ("untied", ALL | {"use_rslora": True}),
    "patterns": (
        "untied",
        ALL | {"rank_pattern": {"q_proj": 2, r"layers\.1\..*_proj": 7}, "alpha_pattern": {"layers.0.mlp.up_proj": 40}},
    ),
    "dora": ("untied", ALL | {"use_dora": True}),
    "embeddings": ("untied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "embeddings with dora": ("untied", {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True}),
    "saved modules": ("untied", ALL | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied, head saved": ("tied", ALL | {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": ("tied", ALL | {"modules_to_save": ["embed_tokens"]}),
    "tied, both saved": ("tied", ALL | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied, one of each": ("tied", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "kept tied, saved": ("tied", ALL | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    "conv1d with dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "renamed": ("llava", {"target_modules": ["q_proj", "linear_1"], "bias": "lora_only"}),
    "convolution": ("vit", {"target_modules": ["projection"]}),
    "1-D convolution": ("whisper", {"target_modules": ["conv1", "conv2"]}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, tied in (("untied", False), ("tied", True)):
        save_tiny("llama", folder / name, tie_word_embeddings=tied)
    for name in ("gpt2", "llava", "vit", "whisper"):
        save_tiny(name, folder / name)
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return adapters.save_adapter(TINY_LLAMA, tmp_path_factory.mktemp("adapter"), **ALL)


@sample(
    case=[
        "patterns",
        "dora",
        "embeddings with dora",
        "saved modules",
        "tied, one of each",
        "conv1d",
        "renamed",
        "convolution",
        "1-D convolution",
        "rslora",
    ]
)
@pytest.mark.parametrize("case", CASES)
def test_a_merge_is_pefts(bases, tmp_path, case):
    base, out = bases / CASES[case][0], tmp_path / "out"
    adapter = adapters.save_adapter(base, tmp_path / "adapter", **CASES[case][1])
    assert qconvert.convert(base, adapter=adapter, dtype="float32", output=out)["passed"]
    wanted, found = adapters.merged(base, adapter), adapters.load(out)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=1e-5, atol=1e-7)
    assert qconvert.verify(out, base, adapter=adapter)["passed"] and not qconvert.verify(out, base)["passed"]
    adapters.merged(base, adapter, torch.bfloat16).save_pretrained(tmp_path / "theirs")
    assert not codes_of(qconvert.verify(tmp_path / "theirs", base, adapter=adapter))


def test_the_bytes_do_not_depend_on_tiles_or_threads(bases, tmp_path, monkeypatch):
    settings = {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True, "r": 16}
    options = {"adapter": adapters.save_adapter(bases / "untied", tmp_path / "adapter", **settings), "dtype": "float32"}
    qconvert.convert(bases / "untied", output=tmp_path / "whole", threads=1, **options)
    for size in (1, 900):
        monkeypatch.setattr(Backend, "tile_values", size)
        qconvert.convert(bases / "untied", output=tmp_path / str(size), threads=3, **options)
        assert shard_bytes(tmp_path / str(size)) == shard_bytes(tmp_path / "whole")


def test_doras_norms_span_every_band(bases, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "BAND_VALUES", 1000)
    test_a_merge_is_pefts(bases, tmp_path, "conv1d with dora")


@pytest.mark.parametrize("flags", [{"scheme": "nvfp4", "scale_rule": "search"}, {"scheme": "fp8-tensor"}])
def test_quantizing_in_the_same_pass_gives_the_codes_of_the_fp32_merge(adapter, tmp_path, flags):
    qconvert.convert(TINY_LLAMA, adapter=adapter, dtype="float32", output=tmp_path / "merged")
    qconvert.quantize(tmp_path / "merged", **flags, dtype="bfloat16", output=tmp_path / "two")
    assert qconvert.quantize(TINY_LLAMA, **flags, adapter=adapter, output=tmp_path / "one")["passed"]
    one, two = ({k: t.view(-1).view(torch.uint8) for k, t in load(tmp_path / n).items()} for n in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    assert qconvert.verify(tmp_path / "one", TINY_LLAMA, adapter=adapter)["passed"]
    assert not qconvert.verify(tmp_path / "one", TINY_LLAMA)["passed"]


def test_each_expert_gets_its_own_term_and_scale(tmp_path):
    base = checkpoints.moe(tmp_path / "base", layers=1, experts=6, hidden=128, inner=32, vocabulary=64)
    with editing_json(checkpoints.adapter(tmp_path / "adapter", base, 4) / "adapter_config.json") as config:
        config["alpha_pattern"] = {"experts.4.up_proj": 40}
    assert qconvert.convert(base, adapter=tmp_path / "adapter", dtype="float32", output=tmp_path / "out")["passed"]
    before, after, terms = load(base), load(tmp_path / "out"), load(tmp_path / "adapter")
    for module in (f"model.layers.0.mlp.experts.{number}.up_proj" for number in range(6)):
        a, b = (terms[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
        wanted = before[f"{module}.weight"] + b @ a * (10 if ".4." in module else 2)
        torch.testing.assert_close(after[f"{module}.weight"], wanted, rtol=1e-5, atol=1e-8)


def test_a_quantized_base(adapter, tmp_path):
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=(base := tmp_path / "base"))
    qconvert.dequantize(base, dtype="float32", output=tmp_path / "decoded")
    assert qconvert.convert(base, adapter=adapter, dtype="float32", output=tmp_path / "out")["passed"]
    wanted = adapters.merged(tmp_path / "decoded", adapter).state_dict()
    torch.testing.assert_close(adapters.load(tmp_path / "out").state_dict(), wanted, rtol=1e-5, atol=1e-7)
    assert qconvert.quantize(base, adapter=adapter, output=tmp_path / "again")["summary"]["schemes"] == {
        "fp8-token": 21
    }
    assert all(qconvert.verify(tmp_path / name, base, adapter=adapter)["passed"] for name in ("out", "again"))


def test_a_small_adapter_that_was_left_out_or_scaled_wrongly_is_caught(tmp_path):
    adapter = adapters.save_adapter(TINY_LLAMA, tmp_path / "adapter", size=0.0001, **ALL)
    assert codes_of(qconvert.verify(TINY_LLAMA, TINY_LLAMA, adapter=adapter)) == {"adapter-differs"}
    qconvert.convert(TINY_LLAMA, adapter=adapter, output=tmp_path / "out")
    before, after = (load(each)["model.layers.0.mlp.up_proj.weight"] for each in (TINY_LLAMA, tmp_path / "out"))
    assert 0 < relative_error(before, after) < 0.004
    assert qconvert.verify(tmp_path / "out", TINY_LLAMA, adapter=adapter)["passed"]
    with editing_json(adapter / "adapter_config.json") as config:
        config["use_rslora"] = True
    assert codes_of(qconvert.verify(tmp_path / "out", TINY_LLAMA, adapter=adapter)) == {"adapter-differs"}


def test_gptq_and_the_kl_gate_run_the_merged_model(tmp_path):
    adapter = adapters.save_adapter(TINY_LLAMA, tmp_path / "adapter", size=0.1, modules_to_save=["lm_head"], **ALL)
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 3)
    options = {"adapter": adapter, "output": tmp_path / "out", "text": text}
    assert qconvert.quantize(TINY_LLAMA, "int8-row", activations="none", max_kl=0.01, **options)["passed"]
    assert qconvert.verify(tmp_path / "out", TINY_LLAMA, logits=True, text=text)["summary"]["logits"]["kl"] > 0.1
    assert qconvert.quantize(TINY_LLAMA, "int8-row", method="gptq", overwrite=True, **options)["passed"]
    assert qconvert.verify(tmp_path / "out", TINY_LLAMA, adapter=adapter, logits=True, text=text, max_kl=0.05)["passed"]


def test_an_adapter_beside_the_full_weights_is_merged_when_asked(adapter, tmp_path):
    both = shutil.copytree(TINY_LLAMA, shutil.copytree(adapter, tmp_path / "both"), dirs_exist_ok=True)
    assert codes_of(qconvert.convert(both)) == {"adapter"}
    record = qconvert.convert(both, adapter=both)
    assert not record["findings"] and not list((tmp_path / "both-merged").glob("adapter*"))
    assert qconvert.verify(tmp_path / "both-merged", both, adapter=both)["passed"]


def test_a_changed_adapter_is_not_resumed_from(adapter, tmp_path):
    own, out = shutil.copytree(adapter, tmp_path / "adapter"), tmp_path / "out"
    for resumed in (0, 2):
        assert qconvert.convert(TINY_LLAMA, adapter=own, output=out, max_error=0)["run"]["resumed_files"] == resumed
    with editing_json(own / "adapter_config.json") as config:
        config["lora_alpha"] += 1
    assert qconvert.convert(TINY_LLAMA, adapter=own, output=out, max_error=0)["run"]["resumed_files"] == 0
    save_file({name: 2 * tensor for name, tensor in load_file(own / WEIGHTS).items()}, own / WEIGHTS)
    assert qconvert.convert(TINY_LLAMA, adapter=own, output=out)["run"]["resumed_files"] == 0
    with pytest.raises(InputError, match="never written to"):
        qconvert.convert(TINY_LLAMA, adapter=own, output=own, overwrite=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": None}, "no peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"peft_type": "PREFIX_TUNING"}, "serve the adapter beside it"),
        ({"alora_invocation_tokens": [5]}, "serve the adapter beside it"),
        ({"layer_replication": [[0, 9]]}, r"layers \[0, 9\], and the base has 3"),
        ({"layer_replication": [3]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "lacks the rows"),
        ({"lora_bias": True}, "lacks lora_B.bias"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 8}, "the rank 8"),
        ({"use_dora": True}, "lacks lora_magnitude_vector"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not valid"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(adapter, tmp_path, change, words):
    own = shutil.copytree(adapter, tmp_path / "adapter")
    with editing_json(own / "adapter_config.json") as config:
        config |= change
    with pytest.raises(InputError, match=words):
        qconvert.convert(TINY_LLAMA, adapter=own, output=tmp_path / "out")


def test_an_adapter_that_does_not_fit_is_refused(bases, adapter, tmp_path):
    wider = save_tiny("llama", tmp_path / "wider", num_hidden_layers=3)
    for base, words in ((wider, r"does not fit.*takes \[\d+\]"), (bases / "gpt2", "the model has none")):
        with pytest.raises(InputError, match=words):
            qconvert.convert(base, adapter=adapter, output=tmp_path / "out")
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        qconvert.convert(TINY_LLAMA, adapter=tmp_path, output=tmp_path / "out")
