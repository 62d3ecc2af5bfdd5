"""The product's verdicts, held to what the engines did in the stored conformance run. `make engines` renews it."""

from pathlib import Path

import pytest

from qconvert.engines import kv_cache_evidence
from tests.sweeps import IS_WHOLE, some
from tools.conformance.results import SOURCE, read_results
from tools.conformance.roster import COMMON, REFERENCES
from tools.conformance.summary import REFUSED, judged, schemes_table, table_of

_, ROWS = read_results()


@pytest.fixture(scope="module")
def found():
    return list(judged({*some(sorted({row.source for row in ROWS}), 6, 0), *REFERENCES.values()}.__contains__))


def test_each_conversion_still_gives_the_output_that_the_engines_tried(found):
    assert [each.row[:2] for each in found if not each.is_current] == []


def test_nothing_that_failed_is_said_to_load(found):
    assert [(each.verdict.engine, *each.row[:2]) for each in found if each.kind == "yes, yet fails"] == []


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_over_a_hundred_architectures_have_few_unknown_verdicts(found, engine):
    own = [each for each in found if each.verdict.engine == engine]
    assert len({row.source.partition("+")[0] for row in ROWS if row.loads(engine) is not None}) >= 100
    assert sum(each.kind == "unknown" for each in own) <= 0.05 * len(own)


def test_a_gpu_is_named_as_loading_only_if_it_did(found):
    named = [each for each in found if each.verdict.gpus]
    assert named
    for each in named:
        outcomes = dict(zip(("SM80", "SM90", "SM100"), each.row.outcomes[2:], strict=True))
        assert not any(loads and outcomes[gpu] == "n" for gpu, loads in each.verdict.gpus.items()), each.row


@pytest.mark.parametrize("source", COMMON)
def test_target_vllm_gives_an_output_that_loads_or_refuses_one_that_does_not(source):
    rows = {row.case: row for row in ROWS if row.source == source}
    assert rows[SOURCE].loads("vllm") is not None and "y" in rows[SOURCE].outcomes[2:]
    targeted = [case for case in rows if case.endswith(" target=vllm")]
    assert len(targeted) == 6
    for case in targeted:
        default = rows[case.removesuffix(" target=vllm")]
        assert default.loads("vllm") is False if rows[case].fingerprint == REFUSED else rows[case].loads("vllm"), case


def test_the_lists_for_the_kv_cache_are_the_runs():
    rows = [row._replace(source=row.source.partition("+")[0]) for row in ROWS if "kv_cache" in row.case]
    assert {row.source for row in rows} == kv_cache_evidence.TRIED and all(row.outcomes[3:] == "yy" for row in rows)
    assert {row.source for row in rows if row.outcomes[2] == "n"} == kv_cache_evidence.NEED_HOPPER


def test_the_manual_has_the_results(found):
    page = (Path(__file__).parents[2] / "docs/engines.md").read_text()
    assert schemes_table(ROWS) in page and (not IS_WHOLE or table_of(found) in page)
