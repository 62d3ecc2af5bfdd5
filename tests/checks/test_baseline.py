import math
import shutil
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, editing, editing_json


@pytest.fixture(autouse=True)
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qconvert.quantize(TINY_LLAMA, "fp8-token", output="earlier", report="earlier.json")


def worse(scheme, baseline="earlier.json", tolerance=None, **flags):
    qconvert.quantize(TINY_LLAMA, scheme, output="new", overwrite=True, **flags)
    record = qconvert.verify("new", TINY_LLAMA, baseline=baseline, tolerance=tolerance)
    found = {each["subject"]: each["problem"] for each in record["findings"] if each["code"] == "regression"}
    assert record["passed"] == (not found) and record["checks"][-1]["name"] == "baseline"
    return found


def test_the_same_or_a_better_release_passes():
    assert not worse("fp8-token") and not worse("fp8-token", "earlier") and not worse("int8-row")


def test_it_names_what_got_worse():
    found = worse("fp8-token", set={"model.layers.1.mlp.down_proj": "nvfp4"})
    assert found.keys() == {"error", "model.layers.1.mlp.down_proj.weight"}
    assert "from fp8-token to nvfp4" in found["model.layers.1.mlp.down_proj.weight"]
    assert worse("fp8-token", skip=["*.down_proj"]).keys() == {"size"}
    assert not worse("fp8-token", tolerance=0.5, skip=["*.down_proj"])
    assert worse("fp8-token", layout="modelopt", tolerance=0.1).keys() == {"transformers", "vllm", "sglang"}


def test_kl_is_compared_only_on_the_same_text():
    Path("text.txt").write_text("A few words to run the models on.")
    options = {"against": TINY_LLAMA, "logits": True, "text": "text.txt"}
    qconvert.verify("earlier", **options, report="kl.json")
    with editing_json(Path("kl.json")) as record:
        record["summary"]["logits"]["kl"] /= 2
    assert [each["subject"] for each in qconvert.verify("earlier", **options, baseline="kl.json")["findings"]] == ["kl"]
    Path("text.txt").write_text("A few words to run the models at.")
    record = qconvert.verify("earlier", **options, baseline="kl.json")
    assert [(each["code"], each["severity"]) for each in record["findings"]] == [("not-compared", "warning")]


@pytest.mark.parametrize("content", ["[]", "{}", '{"schema_version": 2}', "name,scheme", '{"schema_version": 1}'])
def test_what_is_no_report_is_refused(content):
    Path("other.json").write_text(content)
    with pytest.raises(InputError, match=r"--baseline other\.json"):
        qconvert.verify("earlier", baseline="other.json")


def failures(record):
    return {each["subject"]: each["problem"] for each in record["findings"] if each["severity"] == "error"}


def test_a_run_that_failed_is_no_baseline():
    assert not qconvert.verify("earlier", TINY_LLAMA, max_error=1e-4, report="failed.json")["passed"]
    with pytest.raises(InputError, match="a run that failed"):
        qconvert.verify("earlier", TINY_LLAMA, baseline="failed.json")


def test_a_report_saved_by_a_windows_editor_is_the_same_baseline():
    Path("saved.json").write_text(Path("earlier.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert worse("nvfp4", "saved.json") == worse("nvfp4") != {}


@pytest.mark.parametrize("against", [True, False])
@pytest.mark.parametrize(("noise", "is_another_model"), [(0.1, False), (100, True)])
def test_a_fine_tune_may_be_held_to_its_base_and_an_unrelated_model_may_not(noise, is_another_model, against):
    generator = torch.Generator().manual_seed(0)
    with editing(Path(shutil.copytree(TINY_LLAMA, "source"))) as tensors:
        for tensor in tensors.values():
            if tensor.ndim == 2:
                change = noise * tensor.std() * torch.randn(tensor.shape, generator=generator)
                tensor.copy_((tensor + change) / math.hypot(1, noise))
    qconvert.quantize("source", "fp8-token", output="new")
    record = qconvert.verify("new", "source" if against else None, baseline="earlier", tolerance=0.2)
    unrelated = "the baseline is of another model: the shapes are the same, but the weights are unrelated"
    assert failures(record) == ({"model": unrelated} if is_another_model else {})


def test_a_baseline_of_other_shapes_fails(model):
    qconvert.quantize(model, "fp8-token", output="new")
    assert "another model" in failures(qconvert.verify("new", model, baseline="earlier.json"))["model"]


def test_a_new_scheme_fails_unless_its_error_is_measured():
    qconvert.quantize(TINY_LLAMA, "nvfp4", output="new")
    assert "went from fp8-token to nvfp4" in failures(qconvert.verify("new", baseline="earlier.json"))["error"]
    assert qconvert.verify("earlier", baseline="earlier.json")["passed"]


def test_a_new_scheme_fails_against_a_baseline_with_no_error():
    qconvert.verify("earlier", report="unmeasured.json")
    qconvert.quantize(TINY_LLAMA, "nvfp4", output="new")
    assert "the baseline has no" in failures(qconvert.verify("new", TINY_LLAMA, baseline="unmeasured.json"))["error"]
