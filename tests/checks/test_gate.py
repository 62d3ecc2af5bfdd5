import json

import pytest

import qconvert
from qconvert.checks.checklist import NAMES
from tests import checkpoints
from tests.checkpoints import codes_of

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def source(tmp_path):
    return checkpoints.llama(tmp_path / "source")


def ran(record):
    assert [each["name"] for each in record["checks"]] == list(NAMES)
    return {each["name"] for each in record["checks"] if each["ran"]}


def test_a_conversion_runs_what_verify_does_and_a_source_only_adds(tmp_path, source):
    made = qconvert.quantize(source, "fp8-token", output=tmp_path / "q")
    alone, against = qconvert.verify(tmp_path / "q"), qconvert.verify(tmp_path / "q", source)
    assert ran(made) == ran(against) and ran(against) - ran(alone) == {"config", "error"}
    assert "digests" in ran(alone) - ran(qconvert.verify(source))
    assert not {"values", "error"} & ran(qconvert.quantize(source, "fp8-token", dry_run=True))


@pytest.mark.parametrize("pattern", ["", ":*", f":{UP}", f":{UP}.weight", ":*.up_proj", " : model.layers.?.mlp "])
def test_a_waiver_accepts_what_it_names(tmp_path, source, pattern):
    options = {"set": {"*down_proj": "dense", "*self_attn*": "dense", "*gate_proj": "nvfp4"}, "max_error": 0.01}
    waive = [f"max-error{pattern}", "max-error:*gate_proj"]
    assert not qconvert.quantize(source, "nvfp4", output=tmp_path / "q", waive=waive[1:], **options)["passed"]
    record = qconvert.quantize(source, "nvfp4", output=tmp_path / "q", waive=waive, **options)
    assert record["passed"] and all(each["findings"] for each in record["waivers"])
    assert json.loads((tmp_path / "q/qconvert-report.json").read_text())["waivers"] == record["waivers"]
    assert not qconvert.verify(tmp_path / "q", source, max_error=0.01)["passed"]


def test_waivers_show_in_the_summary_and_in_every_report(tmp_path, source, cli):
    reports = [tmp_path / f"report.{form}" for form in ("json", "md", "xml", "csv", "html")]
    flags = ["--max-size", "1", "--waive", "max-size", "--waive", "digest:nothing", *(f"--report={r}" for r in reports)]
    status, out, err = cli("quantize", source, "-s", "fp8-token", "-o", tmp_path / "q", *flags)
    assert status == 0 and "max-size (1 finding)" in out and "not checked" in out and "unused-waiver" in err
    for report in reports:
        assert "Waived by --waive max-size" in report.read_text() and "digest:nothing" in report.read_text()


def test_a_waiver_does_not_pass_a_checkpoint_that_was_never_read(source):
    next(source.glob("*.safetensors")).write_bytes(b"cut")
    assert codes_of(qconvert.verify(source, waive="broken-file")) == {"broken-file"}


def test_a_dry_run_does_not_call_a_waiver_unused(source):
    assert not qconvert.quantize(source, "fp8-token", dry_run=True, waive="max-error")["findings"]


@pytest.mark.parametrize("waiver", ["", ":x", "max-error:"])
def test_half_a_waiver_is_refused(source, waiver):
    with pytest.raises(qconvert.InputError, match="--waive"):
        qconvert.verify(source, waive=[waiver])
