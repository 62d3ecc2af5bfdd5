import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, load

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
