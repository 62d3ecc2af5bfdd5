import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import qconvert
from tests.checkpoints import TINY_LLAMA, editing
from tests.stand_in_hub import REPO, serving

SCHEMA = json.loads((Path(qconvert.__file__).parent / "report/schema.json").read_text())
NAMES = ["fp8", "=<b>|nvfp4"]


@pytest.fixture(autouse=True)
def variants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=NAMES[0])
    qconvert.quantize(TINY_LLAMA, "nvfp4", output=NAMES[1], max_shard_size="100kB")


def test_each_variant_has_the_figures_of_verify_in_every_report(cli):
    Path("text.txt").write_text("A few words to run the models on.")
    reports = [f"--report=report.{form}" for form in ("json", "md", "xml", "csv", "html")]
    status, shown, _ = cli("compare", *NAMES, "--against", TINY_LLAMA, "--logits", "--text", "text.txt", *reports)
    record = json.loads(Path("report.json").read_text())
    jsonschema.validate(record, SCHEMA)
    assert status == 0 and all(word in shown for word in (*NAMES, "KL", "transformers, vllm"))
    for variant in record["summary"]["variants"]:
        alone = qconvert.verify(variant["name"], TINY_LLAMA, logits=True, text="text.txt")
        for key in ("bytes", "bits_per_weight", "relative_error"):
            assert variant[key] == pytest.approx(alone["summary"][key])
        assert variant["logits"] == alone["summary"]["logits"]
        assert variant["loads"] == alone["loads"]
    rows = list(csv.DictReader(Path("report.csv").read_text().splitlines()))
    assert rows[1]["name"] == f"'{NAMES[1]}" and float(rows[0]["kl"]) < float(rows[1]["kl"])
    assert {*NAMES} < {case.get("name") for case in ElementTree.parse("report.xml").iter("testcase")}
    page = Path("report.html").read_text()
    # The source and two variants against their sizes, and each variant's three layers.
    assert page.count('r="10"') == 3 and page.count('r="3"') == 2 * 3
    assert "<b>" not in page + Path("report.md").read_text()


def test_a_broken_variant_fails_and_the_others_are_still_shown(cli):
    with editing(shutil.copytree("fp8", Path("scaled"))) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale"] *= 2
    next(shutil.copytree("fp8", Path("cut")).glob("*.safetensors")).write_bytes(b"")
    record = qconvert.compare(["scaled", "cut", "fp8"], TINY_LLAMA, report=["report.html", "report.xml"])
    assert [each["passed"] for each in record["summary"]["variants"]] == [False, False, True]
    assert {each["subject"].partition(": ")[0] for each in record["findings"]} == {"scaled", "cut"}
    assert cli("compare", "scaled", "fp8", "--against", TINY_LLAMA)[0] == 1


def test_the_source_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.runtime.measure.several_checkpoints.BATCH_BYTES", 100_000)
    with serving(tmp_path / "home") as hub:
        hub.add(TINY_LLAMA)
        assert qconvert.compare(NAMES, REPO)["passed"]
        assert {count for file in TINY_LLAMA.glob("*.safetensors") for count in hub.fetched(file.name)} == {1}
