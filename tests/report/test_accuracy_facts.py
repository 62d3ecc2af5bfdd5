"""What the summary and the reports say of a run of the model, and of the lack of one."""

import csv
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import qconvert
from qconvert.report import provenance, usual, variants, verdicts
from qconvert.report.card.section import how_it_was_made
from qconvert.report.renderers import csv_file, html_page, layer_plot, markdown
from qconvert.report.summary_facts import summary_facts
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES
from tests.checkpoints import TINY_LLAMA
from tests.report.model_runs import as_early, logits_of

SCHEMA = json.loads(Path(usual.__file__).with_name("schema.json").read_text())
HOSTILE = '<script>alert("{name}")</script>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("outputs")


@pytest.fixture(scope="module")
def fp8(folder):
    return qconvert.quantize(TINY_LLAMA, "fp8-token", output=folder / "fp8")


@pytest.fixture(scope="module")
def comparison(folder, fp8):
    return qconvert.compare([folder / "fp8"], against=TINY_LLAMA)


def with_summary(record, **entries):
    return record | {"summary": record["summary"] | entries}


def with_variants(comparison, runs):
    (variant,) = comparison["summary"]["variants"]
    return with_summary(comparison, variants=[variant | {"name": name, "logits": run} for name, run in runs.items()])


def plot_of(record):
    return ElementTree.fromstring(re.search("<svg.*?</svg>", layer_plot.render(record))[0])


def test_the_summary_gives_the_uncertainty_the_tail_the_text_and_the_layers(fp8):
    record = with_summary(fp8, logits=logits_of(kl_stderr=0.0011, simulated=["weights", "activations", "kv_cache"]))
    jsonschema.validate(record, SCHEMA)
    facts = dict(summary_facts(record))
    assert facts["logits"].startswith("KL 0.02 ± 0.0011")
    assert facts["KL spread"] == "median 0.01, 99th percentile 0.2, maximum 2"
    assert facts["measured"] == (
        "on 8,176 tokens of notes.txt, in sequences of up to 512, with weights, activations and the KV cache rounded"
    )
    assert re.findall(r"layers\.(\d)", facts["error rises"]) == ["2", "6", "0"]
    assert "accuracy" not in facts
    assert "not measured" not in verdicts.headline(record)[1]
    assert facts["measured"] in "\n".join(how_it_was_made("a/b", [], record, has_other_text=False))


@pytest.mark.parametrize("kind", ["file", "held-out", "sampled", "built-in", "probes"])
def test_each_kind_of_text_is_named_and_a_files_name_stays_text(fp8, kind):
    record = with_summary(fp8, logits=logits_of(text={"kind": kind, "name": HOSTILE}))
    assert (HOSTILE in dict(summary_facts(record))["measured"]) == (kind in ("file", "held-out"))
    assert "<script" not in html_page.render(record) + markdown.render(record)


def test_a_report_from_before_the_new_fields_claims_nothing_about_what_was_rounded(fp8):
    record = with_summary(fp8, logits=as_early(logits_of()))
    facts = dict(summary_facts(record))
    assert facts["measured"] == "on 8,176 tokens"
    assert "±" not in facts["logits"]
    assert "Error by layer" not in html_page.render(record)


@pytest.mark.parametrize("entries", [{}, {"precisions": ["W8A16"], "kv_cache": "fp8"}])
def test_rounding_at_run_time_with_no_run_is_called_unmeasured(fp8, entries):
    record = with_summary(fp8, **entries)
    facts = dict(summary_facts(record))
    assert verdicts.headline(record)[1].endswith("its accuracy was not measured")
    assert facts["accuracy"].startswith("not measured") and "--logits" in facts["accuracy"]
    assert "as usual" not in facts["error"] and "weights alone" in facts["error"]


def test_the_card_and_a_comparison_say_so_too_but_not_of_weights_alone(fp8, comparison):
    assert "**accuracy**: not measured" in "\n".join(how_it_was_made("a/b", [], fp8, has_other_text=False))
    assert "accuracy was not measured" in verdicts.headline(comparison)[1]
    assert "accuracy" in dict(summary_facts(comparison))
    assert "not measured" not in markdown.render(with_summary(fp8, precisions=["W8A16"]))


def test_a_transformed_models_error_has_no_usual_range(fp8):
    transform = {"name": "rotate", "smoothed": 4, "rotated": ["residual", "values"], "tokens": 2048}
    record = with_summary(fp8, transform=transform)
    jsonschema.validate(record, SCHEMA)
    facts = dict(summary_facts(record))
    assert "against the transformed source" in facts["error"] and "usual" not in facts["error"]
    assert facts["transform"] == (
        "rotated the residual stream and attention's values; smoothed 4 groups of channels, from 2,048 tokens"
    )


def test_the_table_of_usual_kl_has_only_real_families_and_sound_ranges():
    families = {usual.family_of(name) for name in SCHEMES | MLX_SCHEMES}
    assert usual.kl_ranges()
    for kind, low, high in usual.kl_ranges().values():
        assert kind.family in families and re.fullmatch(r"W\dA(4|8|16)", kind.precision) and 0 < low <= high


def test_the_plot_has_a_dot_for_each_measured_layer_and_breaks_at_the_others(fp8):
    plot = plot_of(with_summary(fp8, logits=logits_of()))
    heights = [float(dot.get("cy")) for dot in plot.iter("circle")]
    assert len(heights) == 6 and heights[-1] == min(heights) and heights[0] == max(heights)
    (line,) = [path for path in plot.iter("path") if path.get("fill") == "none"]
    assert line.get("d").count("M") == 2


@pytest.mark.parametrize("error", [0.0, None])
def test_a_model_with_no_error_or_no_finite_one_still_has_a_page(fp8, error):
    record = with_summary(fp8, logits=logits_of(layers=[{"name": "h.0", "error": error}]))
    assert ("Error by layer" in html_page.render(record)) == (error is not None)
    assert "error rises" not in dict(summary_facts(record))


def test_a_comparison_tells_ties_from_real_gaps(comparison):
    runs = {"steadily worse": logits_of(0.021), "best": logits_of(0.02), HOSTILE: logits_of(0.021, noise=0.5)}
    record = with_variants(comparison, runs)
    jsonschema.validate(record, SCHEMA)
    assert dict(summary_facts(record))["lowest KL"].startswith(f"best, but {HOSTILE} cannot be told from it")
    headings, rows = variants.table(record)
    assert headings[-2:] == ["KL", "±"] and float(rows[1][-1]) == pytest.approx(runs["best"]["kl_stderr"], rel=0.05)
    table = list(csv.DictReader(io.StringIO(csv_file.render(record))))
    assert [row["ties_lowest_kl"] for row in table] == ["False", "True", "True"]
    assert float(table[1]["kl_stderr"]) == runs["best"]["kl_stderr"]
    page = html_page.render(record)
    assert "<script" not in page and "cannot be told" in page
    assert len({path.get("stroke") for path in plot_of(record).iter("path") if path.get("fill") == "none"}) == 3


def test_a_comparison_with_no_parts_names_no_winner(comparison):
    record = with_variants(comparison, {"a": as_early(logits_of(0.02)), "b": as_early(logits_of(0.2))})
    assert "lowest KL" not in dict(summary_facts(record))
    assert variants.table(record)[0][-1] == "KL"


def test_the_command_has_the_options_of_a_run_and_no_folder(fp8, comparison):
    options = {"tokens": 4096, "sequence_length": 2048, "reference": "/home/me/source.safetensors"}
    record = with_variants(comparison, {"a": logits_of()}) | {"options": options}
    assert provenance.command(record).endswith("--tokens 4096 --sequence-length 2048 --reference source.safetensors")
    assert "--tokens" not in provenance.command(comparison | {"options": options})
    assert "--transform none" in provenance.command(fp8 | {"options": {"as_given": {"transform": "none"}}})
