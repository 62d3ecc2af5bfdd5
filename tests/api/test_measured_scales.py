"""Scales that were measured on one model are not used for another."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qconvert
from qconvert import InputError
from qconvert.inputs.calibration_file import KEY
from tests.adapters import merged, save_adapter
from tests.checkpoints import DOWN, editing, load
from tests.inference import models

STATIC = {"scheme": "fp8-tensor", "activations": "static"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base, its calibration, a release with measured scales, an adapter, and another model of the same shapes."""
    folder = tmp_path_factory.mktemp("measured")
    base = models.save(models.build("llama"), folder / "base")
    text = models.write_text(folder / "text.txt", models.token_ids(64))
    qconvert.calibrate(base, folder / "base.safetensors", text=text)
    calibration = folder / "base.safetensors"
    qconvert.quantize(base, **STATIC, kv_cache="fp8", calibration=calibration, output=folder / "release")
    save_adapter(base, folder / "adapter", size=0.1, target_modules=["v_proj"])
    with editing(shutil.copytree(base, folder / "other")) as tensors:
        for name in tensors:
            if name.endswith("layernorm.weight"):
                tensors[name] *= 8
    qconvert.calibrate(folder / "other", folder / "other.safetensors", text=text)
    return folder


def measured_scales(folder):
    suffixes = ".input_scale", ".k_scale", ".v_scale"
    return {name: tensor.item() for name, tensor in load(folder).items() if name.endswith(suffixes)}


def with_details(source, path, change):
    with safe_open(source, "pt") as file:
        details = json.loads(file.metadata()[KEY])
    change(details)
    save_file(load_file(source), path, {KEY: json.dumps(details)})
    return path


def test_a_calibration_of_another_model_of_the_same_shapes_is_refused(made, tmp_path):
    with pytest.raises(InputError, match=r"base\.safetensors was measured on another model .*layernorm"):
        qconvert.quantize(made / "other", **STATIC, calibration=made / "base.safetensors", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_small_change_to_one_weight_makes_another_model(made, tmp_path):
    with editing(shutil.copytree(made / "base", tmp_path / "tuned")) as tensors:
        tensors[f"{DOWN}.weight"] *= 1.02
    with pytest.raises(InputError, match=f"{DOWN}.weight differs"):
        qconvert.quantize(tmp_path / "tuned", **STATIC, calibration=made / "base.safetensors", dry_run=True)


@pytest.mark.parametrize("form", ["resharded", "float32", "float16", "fp8-token", "nvfp4"])
def test_a_calibration_serves_its_model_in_any_form(made, tmp_path, form):
    copy = tmp_path / "copy"
    if form in ("fp8-token", "nvfp4"):
        qconvert.quantize(made / "base", form, output=copy)
    else:
        qconvert.convert(made / "base", dtype=None if form == "resharded" else form, max_shard_size="50kB", output=copy)
    assert qconvert.quantize(copy, **STATIC, calibration=made / "base.safetensors", dry_run=True)["passed"]


def test_an_adapter_needs_a_calibration_of_its_own(made, tmp_path, cli):
    base = made / "base"
    adapter = made / "adapter"
    with pytest.raises(InputError, match=r"v_proj\.weight differs.* the same --adapter"):
        qconvert.quantize(base, **STATIC, adapter=adapter, calibration=made / "base.safetensors", dry_run=True)

    tuned = tmp_path / "tuned.safetensors"
    assert cli("calibrate", base, "--adapter", adapter, "--text", made / "text.txt", "-o", tuned)[0] == 0
    qconvert.quantize(base, **STATIC, adapter=adapter, kv_cache="fp8", calibration=tuned, output=tmp_path / "out")
    cache = merged(base, adapter)(models.token_ids(64)[None]).past_key_values
    scale = measured_scales(tmp_path / "out")["model.layers.0.self_attn.v_scale"]
    assert scale == pytest.approx(cache.layers[0].values.abs().max().item() / 448, rel=0.02)
    assert scale != pytest.approx(measured_scales(made / "release")["model.layers.0.self_attn.v_scale"], rel=0.02)

    qconvert.convert(base, adapter=adapter, output=tmp_path / "merged")
    assert qconvert.quantize(tmp_path / "merged", **STATIC, calibration=tuned, dry_run=True)["passed"]
    with pytest.raises(InputError, match="another model"):
        qconvert.quantize(base, **STATIC, calibration=tuned, dry_run=True)


def test_a_file_from_before_the_sample_still_serves_its_model(made, tmp_path):
    old = with_details(made / "base.safetensors", tmp_path / "old.safetensors", lambda details: details.pop("weights"))
    record = qconvert.quantize(made / "base", **STATIC, kv_cache="fp8", calibration=old, output=tmp_path / "out")
    assert any("does not say which weights" in note for note in record["notes"])
    assert measured_scales(tmp_path / "out") == measured_scales(made / "release")
    with pytest.raises(InputError, match="--adapter"):
        qconvert.quantize(made / "base", **STATIC, adapter=made / "adapter", calibration=old, dry_run=True)


@pytest.mark.parametrize("weights", [[], {"a": {}}, {"a": {"shape": [1], "roundings": [], "values": "AAA="}}])
def test_a_malformed_sample_is_refused(made, tmp_path, weights):
    path = tmp_path / "bad.safetensors"
    with_details(made / "base.safetensors", path, lambda details: details.update(weights=weights))
    with pytest.raises(InputError, match=r"bad\.safetensors: .* malformed"):
        qconvert.quantize(made / "base", **STATIC, calibration=path, dry_run=True)


def test_like_lends_its_scales_only_to_the_model_that_they_were_measured_on(made, tmp_path):
    qconvert.quantize(made / "base", like=made / "release", output=tmp_path / "again")
    assert measured_scales(tmp_path / "again") == measured_scales(made / "release")
    with pytest.raises(InputError, match=r"--like .* measured on another model"):
        qconvert.quantize(made / "other", like=made / "release", dry_run=True)
    with pytest.raises(InputError, match="has an adapter"):
        qconvert.quantize(made / "base", adapter=made / "adapter", like=made / "release", dry_run=True)


def test_like_takes_input_and_cache_scales_from_a_calibration(made, tmp_path):
    calibration = made / "other.safetensors"
    qconvert.quantize(made / "other", like=made / "release", calibration=calibration, output=tmp_path / "like")
    qconvert.quantize(made / "other", **STATIC, kv_cache="fp8", calibration=calibration, output=tmp_path / "named")
    assert measured_scales(tmp_path / "like") == measured_scales(tmp_path / "named")
    key_scale = "model.layers.0.self_attn.k_scale"
    assert measured_scales(tmp_path / "like")[key_scale] == 8 * measured_scales(made / "release")[key_scale]


def test_a_form_with_no_measured_scales_serves_any_model(made, tmp_path):
    qconvert.quantize(made / "base", "fp8-token", output=tmp_path / "dynamic")
    qconvert.quantize(made / "other", like=tmp_path / "dynamic", output=tmp_path / "out")
    assert load(tmp_path / "out")[f"{DOWN}.weight"].dtype == torch.float8_e4m3fn
