"""When a rise in KL over a baseline's is a regression, when it is chance, and when the two are unlike."""

import json
import random

import pytest

import qconvert
from qconvert import InputError
from qconvert.checks.baseline import check_baseline
from qconvert.checks.earlier_release import read_baseline
from tests.checkpoints import TINY_LLAMA
from tests.report.model_runs import as_early, logits_of

REGRESSION = [("regression", "error")]
NOT_COMPARED = [("not-compared", "warning")]
WITH_CACHE = ["weights", "activations", "kv_cache"]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return qconvert.quantize(TINY_LLAMA, "fp8-token", output=tmp_path_factory.mktemp("fp8") / "out")


@pytest.fixture
def judge(record, tmp_path):
    """Gives the codes and severities of the findings on one release, with two runs and any changes to its summary."""

    def findings(before, now, then=(), since=(), config=()):
        summary = record["summary"] | dict(then)
        (tmp_path / "old.json").write_text(json.dumps(record | {"summary": summary | {"logits": before}}))
        earlier = read_baseline(tmp_path / "old.json", tolerance=None)
        summary |= dict(since) | {"logits": now}
        checked = check_baseline(earlier, summary, record["tensors"], [], dict(config))
        return [(finding.code, finding.severity) for finding in checked.findings]

    return findings


def test_a_rise_must_pass_both_the_tolerance_and_chance(judge):
    assert judge(logits_of(0.02), logits_of(0.021)) == []
    assert judge(logits_of(0.02), logits_of(0.023)) == REGRESSION
    assert judge(logits_of(0.02), logits_of(0.023, noise=0.7)) == []
    assert judge(logits_of(0.02), logits_of(0.002)) == []


@pytest.mark.parametrize("before", [logits_of(tokens=4088), as_early(logits_of()), as_early(logits_of(tokens=4088))])
def test_runs_that_cannot_be_paired_need_a_larger_rise(judge, before):
    assert judge(before, logits_of(0.023)) == []
    assert judge(before, logits_of(0.04)) == REGRESSION


def test_an_unchanged_release_seldom_fails_on_other_tokens(judge):
    generator = random.Random(0)

    def draw(tokens):
        run = logits_of(noise=0.5, seed=generator.random(), scatter=0, tokens=tokens)
        return run | {"kl": generator.gauss(run["kl"], run["kl_stderr"])}

    assert sum(bool(judge(draw(8000), draw(8176))) for _ in range(100)) <= 6


@pytest.mark.parametrize(
    "before",
    [
        logits_of(text_digest="other"),
        logits_of(text={"kind": "held-out", "name": "notes.txt"}),
        logits_of(sequence_length=4096),
        as_early(logits_of(text_digest=None)),
    ],
)
def test_another_text_or_sequence_length_is_not_compared(judge, before):
    assert judge(before, logits_of(0.2)) == NOT_COMPARED


def test_an_early_baseline_had_sequences_of_512(judge):
    assert judge(as_early(logits_of(tokens=4088)), logits_of(0.2, sequence_length=2048)) == NOT_COMPARED


def test_a_text_that_fits_one_sequence_is_the_same_at_any_length(judge):
    assert judge(logits_of(tokens=100), logits_of(0.2, tokens=100, sequence_length=2048)) == REGRESSION


def test_an_early_baseline_is_not_held_to_a_rounding_that_it_left_out(judge):
    early = as_early(logits_of())
    cache = {"kv_cache": "fp8"}
    assert judge(early, logits_of(0.2, simulated=WITH_CACHE), then=cache) == NOT_COMPARED
    assert judge(early, logits_of(0.2), config={"quantization_config": {"dequantize": True}}) == NOT_COMPARED
    assert judge(early, logits_of(0.2), then={"layout": "fp8"}) == NOT_COMPARED
    # A cache that the new release adds is a change in the release, and not in the measure.
    assert judge(early, logits_of(0.2, simulated=WITH_CACHE), since=cache) == REGRESSION
    assert judge(logits_of(), logits_of(0.2, simulated=WITH_CACHE), since=cache) == REGRESSION


def test_errors_against_differently_transformed_sources_are_not_compared(judge):
    smoothed = {"transform": {"name": "smooth"}, "relative_error": 0.5}
    assert judge(logits_of(), logits_of(), since=smoothed) == NOT_COMPARED
    assert judge(logits_of(), logits_of(), then={"transform": {"name": "smooth"}}, since=smoothed) == REGRESSION


@pytest.mark.parametrize("fields", [{"kl_parts": ["x"]}, {"kl_stderr": []}, {"text": "file"}, {"simulated": 3}])
def test_a_malformed_run_is_no_baseline(judge, fields):
    with pytest.raises(InputError, match="is not a report of one release"):
        judge(logits_of(**fields), logits_of())
