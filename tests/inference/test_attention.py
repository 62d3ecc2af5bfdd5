import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import qconvert
from qconvert import InputError
from qconvert.inputs.calibration_file import KEY
from tests.checkpoints import TINY_LLAMA, load
from tests.inference import models

TEXT = "Keys are measured after the rotary embedding, and values as they are."
NAMES = {"compressed-tensors": ("k_scale", "v_scale"), "modelopt": ("k_proj.k_scale", "v_proj.v_scale")}


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    (text := tmp_path_factory.mktemp("cache") / "text.txt").write_text(TEXT)
    qconvert.calibrate(TINY_LLAMA, text.with_name("stats.safetensors"), text=text)
    return text.with_name("stats.safetensors")


@pytest.mark.parametrize("layout", NAMES)
def test_scales_cover_what_transformers_puts_in_its_cache(calibration, tmp_path, layout):
    options = {"kv_cache": "fp8", "calibration": calibration, "layout": layout, "max_shard_size": "200kB"}
    record = qconvert.quantize(TINY_LLAMA, "fp8-token", skip=["*.0.self_attn"], output=tmp_path / "out", **options)
    assert not record["findings"] and not qconvert.verify(tmp_path / "out", TINY_LLAMA)["findings"]
    ids, tensors = (
        AutoTokenizer.from_pretrained(TINY_LLAMA)(TEXT, return_tensors="pt").input_ids,
        load(tmp_path / "out"),
    )
    for number, layer in enumerate(AutoModelForCausalLM.from_pretrained(TINY_LLAMA)(ids).past_key_values.layers):
        for name, held in zip(NAMES[layout], (layer.keys, layer.values), strict=True):
            scale = tensors[f"model.layers.{number}.self_attn.{name}"].item()
            assert scale == pytest.approx(held.abs().max().item() / 448, rel=0.02)
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    qconvert.dequantize(tmp_path / "out", output=tmp_path / "back")
    assert load(tmp_path / "back").keys() == load(TINY_LLAMA).keys()


def test_transformers_runs_it(calibration, tmp_path):
    qconvert.quantize(TINY_LLAMA, "fp8-token", kv_cache="fp8", calibration=calibration, output=tmp_path / "out")
    model, found = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values()) and model(torch.arange(9)[None]).logits.isfinite().all()


def test_refusals(calibration):
    with pytest.raises(InputError, match="no --calibration"):
        qconvert.quantize(TINY_LLAMA, "fp8-token", kv_cache="fp8", dry_run=True)
    with pytest.raises(InputError, match="no place for --kv-cache"):
        qconvert.quantize(
            TINY_LLAMA, "fp8-block128", layout="fp8", kv_cache="fp8", calibration=calibration, dry_run=True
        )


SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "vocab_size": 320,
    "vocab_size_per_layer_input": 320,
    "hidden_size": 64,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
SHARING_MODELS = {
    "gemma4_text": {"global_head_dim": 32},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 32},
}


@pytest.mark.parametrize("model_type", SHARING_MODELS)
def test_layers_that_share_a_cache_get_the_scales_of_the_layer_that_they_read(model_type, text, tmp_path):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHARING, **SHARING_MODELS[model_type])
    source = models.save(AutoModelForCausalLM.from_config(config).bfloat16(), tmp_path / "model")
    stats = tmp_path / "stats.safetensors"
    qconvert.calibrate(source, stats, text=text)
    assert qconvert.quantize(source, "fp8-token", kv_cache="fp8", calibration=stats, output=tmp_path / "out")["passed"]
    tensors = load(tmp_path / "out")
    for name in ("k_scale", "v_scale"):
        scales = [tensors[f"model.layers.{number}.self_attn.{name}"].item() for number in range(4)]
        assert scales[2:] == scales[:2] and scales[0] != scales[1]

    # The first release measured only the layers that write to the cache.
    measured = {
        name: vector for name, vector in load_file(stats).items() if not re.search(r"\.[23]\.self_attn.[kv]", name)
    }
    save_file(measured, tmp_path / "old.safetensors", {KEY: '{"version": 1}'})
    with pytest.raises(InputError, match="shares another layer's KV cache"):
        qconvert.quantize(source, "fp8-token", kv_cache="fp8", calibration=tmp_path / "old.safetensors", dry_run=True)
