"""What the summary says of mixed formats, the KV cache and earlier roundings."""

import pytest

import qconvert
from qconvert.checks.thresholds import Thresholds, judge_kl
from qconvert.report.summary_facts import summary_facts
from qconvert.report.usual import KlKind, kl_ranges
from tests.checkpoints import TINY_LLAMA


def test_a_mixed_release_says_which_layers_have_what(tmp_path):
    rules = {"*.mlp.*": "nvfp4", "*.layers.1.mlp.down_proj": "fp8-token"}
    made = qconvert.quantize(TINY_LLAMA, "fp8-token", set=rules, output=tmp_path / "q")
    for record in (made, qconvert.inspect(tmp_path / "q"), qconvert.verify(tmp_path / "q")):
        facts = dict(summary_facts(record))
        assert facts["format"].startswith("W8A8 (fp8-token) and W4A16 (nvfp4)")
        assert facts["W4A16"] == "nvfp4 in 8 tensors: mlp.down_proj in layers 0, 2; mlp.gate_proj; mlp.up_proj"
        assert facts["W8A8"].startswith("fp8-token in 13 tensors: mlp.down_proj in layer 1; self_attn.k_proj;")


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_the_kv_cache_is_in_every_summary(tmp_path, layout, calibration):
    flags = {"layout": layout, "calibration": calibration, "kv_cache": "fp8", "activations": "static"}
    made = qconvert.quantize(TINY_LLAMA, "fp8-tensor", output=tmp_path / "q", **flags)
    for record in (made, qconvert.inspect(tmp_path / "q"), qconvert.verify(tmp_path / "q")):
        assert dict(summary_facts(record))["KV cache"] == "fp8"
    assert "kv_cache" not in qconvert.dequantize(tmp_path / "q")["summary"]


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "stats.safetensors"
    qconvert.calibrate(TINY_LLAMA, path, tokens=64)
    return path


@pytest.mark.parametrize("by_way_of_dense", [False, True])
def test_a_requantization_says_what_its_figure_is_against(tmp_path, by_way_of_dense):
    source = tmp_path / "int4"
    qconvert.quantize(TINY_LLAMA, "int4-group32", output=source)
    if by_way_of_dense:
        qconvert.dequantize(source, output=(source := tmp_path / "dense"))
    made = qconvert.quantize(source, "fp8-token", output=tmp_path / "fp8")
    for record in (made, qconvert.verify(tmp_path / "fp8", source)):
        error = dict(summary_facts(record))["error"]
        assert "from its int4-group32 source" in error and "usual" not in error
    error = dict(summary_facts(qconvert.verify(tmp_path / "fp8", TINY_LLAMA)))["error"]
    assert "earlier rounding to int4-group32" in error and "usual" not in error
    assert qconvert.inspect(tmp_path / "fp8")["summary"]["earlier_schemes"] == ["int4-group32"]


@pytest.mark.parametrize(
    ("rounding", "perplexity", "precision", "advice"),
    [
        ("rtn", 9.0, "W4A16", "Use --method gptq, a finer scheme or --skip"),
        ("gptq", 9.0, "W4A4", "Use --activations none, a finer scheme or --skip"),
        ("rtn", None, "W8A16", "Leave the worst layers unquantized with --skip"),
    ],
)
def test_advice_on_kl_is_of_ways_that_are_still_open(rounding, perplexity, precision, advice):
    logits = {"kl": 1.0, "top1_agreement": 0.6, "source_perplexity": perplexity}
    summary = {"schemes": {"any": 1}, "precisions": [precision], "rounding": rounding, "logits": logits}
    assert [finding.mend for finding in judge_kl(summary, Thresholds(max_kl=0.1))] == [advice]


@pytest.mark.parametrize(
    ("scheme", "rules", "is_usual"),
    [("int8-row", {}, True), ("W8A8", {}, False), ("fp8-token", {"*.0.mlp.*": "nvfp4"}, False)],
)
def test_the_weights_error_is_called_usual_only_where_it_tells(tmp_path, scheme, rules, is_usual):
    record = qconvert.quantize(TINY_LLAMA, scheme, set=rules, transform="none", output=tmp_path / "q")
    error = dict(summary_facts(record))["error"]
    assert ("usual" in error) == is_usual and ("weights alone" in error) == (scheme == "W8A8")


@pytest.mark.parametrize(
    ("share", "agreement", "words"),  # of the greatest usual KL
    [(1, 0.8, "as usual"), (1.3, 0.8, "ABOVE the usual"), (40, 0.1, "ABOVE the usual"), (1, 0.004, None)],
)
def test_a_ruined_models_kl_is_not_called_usual(tmp_path, share, agreement, words):
    kl = share * kl_ranges()[KlKind("W4A16", "nvfp4", is_fitted=False)].high
    record = qconvert.quantize(TINY_LLAMA, "nvfp4", dry_run=True)
    logits = {"kl": kl, "top1_agreement": agreement, "perplexity": 9.0, "source_perplexity": 8.0, "tokens": 64}
    record["summary"]["logits"] = logits
    line = dict(summary_facts(record))["logits"]
    assert words in line if words else "usual" not in line
