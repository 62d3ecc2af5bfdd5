from pathlib import Path

import pytest

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, editing_json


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
    assert worse("fp8-token", layout="modelopt", tolerance=0.1).keys() == {"transformers", "vllm"}


def test_kl_is_compared_only_on_the_same_text():
    Path("text.txt").write_text("A few words to run the models on.")
    options = {"against": TINY_LLAMA, "logits": True, "text": "text.txt"}
    qconvert.verify("earlier", **options, report="kl.json")
    with editing_json(Path("kl.json")) as record:
        record["summary"]["logits"]["kl"] /= 2
    assert [each["subject"] for each in qconvert.verify("earlier", **options, baseline="kl.json")["findings"]] == ["kl"]
    record = qconvert.verify("earlier", TINY_LLAMA, baseline="kl.json")
    assert [(each["code"], each["severity"]) for each in record["findings"]] == [("not-compared", "warning")]


@pytest.mark.parametrize("content", ["[]", "{}", '{"schema_version": 2}', "name,scheme", '{"schema_version": 1}'])
def test_what_is_no_report_is_refused(content):
    Path("other.json").write_text(content)
    with pytest.raises(InputError, match=r"--baseline other\.json"):
        qconvert.verify("earlier", baseline="other.json")
