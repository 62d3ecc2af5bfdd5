"""Files that a release stored open, whole, in this one."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import torch

import qconvert
from tests.checkpoints import load
from tests.report.test_reports import SCHEMA

FOLDERS = sorted((Path(__file__).parent.parent / "fixtures").glob("stored-v*"))


def every_version_of(name):
    folders = [folder for folder in FOLDERS if (folder / name).exists()]
    assert folders
    return pytest.mark.parametrize("stored", folders, ids=lambda path: path.name)


every_version = every_version_of("quantized")


def assert_same(first, second):
    a, b = load(first), load(second)
    assert a.keys() == b.keys() and all(torch.equal(a[name].float(), b[name].float()) for name in a)


@every_version
def test_checkpoints_verify_and_decode_as_they_did(stored, tmp_path):
    for name in ("quantized", "dequantized", "file.safetensors"):
        assert qconvert.verify(stored / name, stored / "source")["passed"]
    qconvert.dequantize(stored / "quantized", output=tmp_path / "back")
    assert_same(tmp_path / "back", stored / "dequantized")


@every_version
def test_the_recipe_gives_the_same_tensors(stored, tmp_path):
    qconvert.quantize(stored / "source", recipe=stored / "quantized/qconvert-recipe.toml", output=tmp_path / "again")
    assert_same(tmp_path / "again", stored / "quantized")


@every_version
def test_the_calibration_gives_input_scales(stored, tmp_path):
    qconvert.quantize(
        stored / "source",
        "fp8-tensor",
        activations="static",
        calibration=stored / "calibration.safetensors",
        output=tmp_path / "static",
    )
    assert sum(name.endswith(".input_scale") for name in load(tmp_path / "static")) == 7


@every_version
def test_the_report_meets_the_schema_and_has_lost_no_field(stored, tmp_path):
    old = json.loads((stored / "quantized/qconvert-report.json").read_text())
    jsonschema.validate(old, SCHEMA)
    new = qconvert.quantize(stored / "source", "nvfp4", budget=6, output=tmp_path / "new")
    pairs = [
        (old, new),
        (old["tensors"][0], new["tensors"][0]),
        *((old[key], new[key]) for key in ("summary", "options", "source")),
    ]
    assert all(before.keys() <= now.keys() for before, now in pairs)


@every_version
def test_the_report_serves_as_a_baseline(stored):
    record = qconvert.verify(stored / "quantized", stored / "source", baseline=stored / "quantized")
    assert record["passed"] and record["checks"][-1]["name"] == "baseline"


@every_version_of("transformed")
def test_a_transformed_checkpoint_is_held_to_its_source(stored):
    record = qconvert.verify(stored / "transformed", stored / "source")
    assert record["passed"]
    assert record["summary"]["transform"]["rotated"] == ["residual", "values"]


@every_version_of("reference.safetensors")
def test_a_reference_stands_for_the_source_s_run(stored, tmp_path):
    reference = shutil.copy(stored / "reference.safetensors", tmp_path)
    record = qconvert.verify(stored / "source", stored / "source", logits=True, reference=reference)
    assert record["summary"]["logits"]["tokens"] == 63
    assert record["summary"]["logits"]["kl"] < 1e-4
