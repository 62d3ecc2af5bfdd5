"""The product's verdicts, held to what the engines did in the stored conformance run. `make engines` renews it."""

import json
from pathlib import Path

import pytest

from qconvert.engines import ENGINES, kv_cache_evidence
from tests.sweeps import IS_WHOLE, some
from tools.conformance import changes, makers
from tools.conformance.results import COLUMNS, PENDING, SOURCE, read_results
from tools.conformance.roster import COMMON, REFERENCES
from tools.conformance.summary import REFUSED, judged, schemes_table, table_of

DOCS = Path(__file__).parents[2] / "docs"
_, ROWS = read_results()


@pytest.fixture(scope="module")
def found():
    return list(judged({*some(sorted({row.source for row in ROWS}), 6, 0), *REFERENCES.values()}.__contains__))


def test_each_conversion_still_gives_the_output_that_the_engines_tried(found):
    assert [each.row[:2] for each in found if not each.is_current] == []


def test_nothing_that_failed_is_said_to_load(found):
    assert [(each.verdict.engine, *each.row[:2]) for each in found if each.kind == "yes, yet fails"] == []


@pytest.mark.parametrize(("engine", "least"), [("vllm", 200), ("sglang", 40), ("transformers", 200)])
def test_many_architectures_have_few_unknown_verdicts(found, engine, least):
    own = [each for each in found if each.verdict.engine == engine]
    assert len({row.source.partition("+")[0] for row in ROWS if row.loads(engine) is not None}) >= least
    assert sum(each.kind == "unknown" for each in own) <= 0.05 * len(own)


def test_a_gpu_is_named_as_loading_only_if_it_did(found):
    named = [each for each in found if each.verdict.gpus]
    assert named
    for each in named:
        outcomes = dict(zip(("SM80", "SM90", "SM100"), each.row.outcomes[COLUMNS[each.verdict.engine]], strict=True))
        assert not any(loads and outcomes[gpu] == "n" for gpu, loads in each.verdict.gpus.items()), each.row


@pytest.mark.parametrize("source", COMMON)
def test_target_vllm_gives_an_output_that_loads_or_refuses_one_that_does_not(source):
    rows = {row.case: row for row in ROWS if row.source == source}
    assert rows[SOURCE].loads("vllm") is not None and "y" in rows[SOURCE].outcomes[COLUMNS["vllm"]]
    targeted = [case for case in rows if case.endswith(" target=vllm")]
    assert len(targeted) == 6
    for case in targeted:
        default = rows[case.removesuffix(" target=vllm")]
        assert default.loads("vllm") is False if rows[case].fingerprint == REFUSED else rows[case].loads("vllm"), case


def test_the_list_for_the_kv_cache_is_the_runs():
    rows = [row._replace(source=row.source.partition("+")[0]) for row in ROWS if "kv_cache" in row.case]
    assert {row.source for row in rows} == kv_cache_evidence.TRIED


def test_the_manual_has_the_results(found):
    assert schemes_table(ROWS) in (DOCS / "engines.md").read_text()
    assert not IS_WHOLE or table_of(found) in (DOCS / "conformance.md").read_text()


def test_no_result_is_still_to_come():
    assert [row[:2] for row in ROWS if PENDING in row.outcomes] == []


def test_nine_in_ten_text_generation_classes_are_covered_and_the_rest_are_listed():
    known = ENGINES["vllm"].known
    classes = json.loads(makers.TEXT_CLASSES.read_text())
    uncovered = {name for name in classes if not (known.layers.architecture(name) and known.history(name))}
    assert len(uncovered) <= 0.1 * len(classes)
    page = (DOCS / "conformance.md").read_text()
    assert [name for name in uncovered if f"`{name}`" not in page] == []


def test_what_two_targets_are_given_loads_in_both():
    rows = [row for row in ROWS if row.case.endswith("target=vllm,sglang") and row.fingerprint != REFUSED]
    assert len({row.source for row in rows}) >= 40
    assert [row[:2] for row in rows if False in (row.loads("vllm"), row.loads("sglang"))] == []


def test_a_new_version_shows_what_changed():
    before = changes.snapshot()
    layers = before.layers["vllm"] | {"NovaForCausalLM": "{}", "LlamaForCausalLM": "{}"}
    key = "LlamaForCausalLM", "nvfp4 layout=modelopt"
    results = before.results | {key: before.results[key].with_answers({3: "KeyError"})}
    after = changes.Snapshot(
        [*before.versions[:2], "9.9", before.versions[3]], before.layers | {"vllm": layers}, results
    )
    assert list(changes.between(before, after)) == [
        f"vLLM: {before.versions[2]} is now 9.9.",
        "vLLM, layers changed (1): LlamaForCausalLM",
        "vLLM, layers now known (1): NovaForCausalLM",
        "vLLM: LlamaForCausalLM nvfp4 layout=modelopt now fails: KeyError",
    ]
