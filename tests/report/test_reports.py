import csv
import json
from html.parser import HTMLParser
from importlib.resources import files
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from safetensors.torch import save_file

import qconvert
from tests.checkpoints import TINY_LLAMA, normal

SCHEMA = json.loads(files("qconvert.report").joinpath("schema.json").read_text())
FORMS = ("json", "md", "xml", "csv", "html")
NAMES = [
    "=cmd|' /C calc'!A0",
    "@x+1",
    "<script>alert(1)</script>",
    '"><img src=x onerror=y>',
    "[bold red]x[/]",
    "[/oops]",
    "\x1b[2Jwipe\x07",
    "a\nb\x00",
    "[link](http://x.y) *z* `c` a|b",
    "\u202eevil",
    ":smile:",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_every_verb_meets_the_schema_and_the_schema_names_every_field(tmp_path, cli):
    out = tmp_path / "q"
    runs = [
        ["quantize", TINY_LLAMA, "-s", "nvfp4", "--dry-run"],
        ["quantize", TINY_LLAMA, "-s", "nvfp4", "-o", out],
        ["dequantize", out],
        ["verify", out],
        ["verify", out, "--against", TINY_LLAMA, "--max-error", "0.01"],
        ["inspect", out, "--stats"],
        ["calibrate", TINY_LLAMA, "--tokens", "16", "-o", tmp_path / "stats.safetensors"],
        ["verify", tmp_path / "absent"],
        ["quantize", "--no-such-flag"],
    ]
    statistics, known = set(SCHEMA["$defs"]["statistics"]["properties"]), SCHEMA["properties"]
    for arguments in runs:
        record = json.loads(cli(*arguments, "--json")[1], parse_constant=pytest.fail)
        jsonschema.validate(record, SCHEMA)
        assert set(record) <= set(known) and set(record.get("run", ())) <= set(known["run"]["properties"])
        assert set(record["summary"]) <= statistics | set(known["summary"]["properties"])
        assert all(set(row) <= statistics | set(known["tensors"]["items"]["properties"]) for row in record["tensors"])


def test_an_exact_result_has_no_worst_tensors(tmp_path, model, cli):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "q")
    status, out, _ = cli("dequantize", tmp_path / "q", "--dtype", "float32")
    assert status == 0 and "worst" not in out


def test_reports_agree_on_a_failed_gate(tmp_path):
    paths = {form: tmp_path / "reports" / f"r.{form}" for form in FORMS}
    record = qconvert.quantize(
        TINY_LLAMA,
        "fp8-token",
        set={"*.1.mlp.down_proj": "nvfp4"},
        max_error=0.05,
        output=tmp_path / "q",
        report=list(paths.values()),
    )
    failed = ["model.layers.1.mlp.down_proj.weight"]
    assert json.loads(paths["json"].read_text()) == record and not record["passed"]
    suite = ElementTree.parse(paths["xml"]).find("testsuite")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == failed and suite.get(
        "failures"
    ) == "1"
    rows = list(csv.DictReader(paths["csv"].open()))
    assert len(rows) == 29 and [row["name"] for row in rows if row["passed"] == "False"] == failed
    assert "failed" in paths["md"].read_text() and failed[0] in paths["md"].read_text()
    cells = [
        attributes for tag, attributes in Page(paths["html"].read_text()).tags if tag == "td" and "title" in attributes
    ]
    assert len(cells) == 21 and [cell["title"] for cell in cells if "failed" in cell["class"]] == failed


def test_names_from_a_checkpoint_stay_text(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "300")
    source = tmp_path / "in.safetensors"
    save_file({f"{name}.0.{name}.weight": normal(16, 16) for name in NAMES}, source)
    reports = [word for form in FORMS for word in ("--report", tmp_path / f"r.{form}")]
    for arguments in (
        ["inspect"],
        ["quantize", "-s", "nvfp4", "--dry-run"],
        ["quantize", "-s", "nvfp4", "--skip", "wipe"],
        ["quantize", "-s", "nvfp4", "--max-error", "0.001", *reports],
    ):
        status, out, err = cli(*arguments, source)
        assert status in (0, 1, 2) and not any(raw in out + err for raw in ("\x1b[2J", "\x07", "\x00", "\u202e", "😄"))
        assert status or ("[bold red]x[/]" in out and "\\x1b[2Jwipe" in out)
    for markup in (
        (tmp_path / "r.html").read_text(),
        MarkdownIt().enable("table").render((tmp_path / "r.md").read_text()),
    ):
        page = Page(markup)
        assert not {tag for tag, _ in page.tags} & {"script", "img", "a", "em", "code", "link"}
        assert not any(key.startswith("on") for _, attributes in page.tags for key in attributes)
        assert all(name in page.text for name in NAMES if name.isprintable())
    assert len(ElementTree.parse(tmp_path / "r.xml").findall(".//failure")) == len(NAMES)
    names = [row["name"] for row in csv.DictReader((tmp_path / "r.csv").open())]
    assert len(names) == len(NAMES) and not any(name.startswith(("=", "@")) for name in names)


def test_a_report_in_the_models_folder_is_replaced_and_not_shipped(tmp_path, model):
    reports = [model / f"report.{form}" for form in FORMS]
    for limit in (0.01, 0.2):
        qconvert.quantize(model, "nvfp4", max_error=limit, report=reports, output=tmp_path / "q")
    assert json.loads(reports[0].read_text())["passed"] and not list((tmp_path / "q").glob("report.*"))


def test_a_broken_checkpoint_keeps_its_config(model):
    next(model.glob("*.safetensors")).write_text("broken")
    with pytest.raises(qconvert.InputError, match="--report"):
        qconvert.verify(model, report=model / "config.json")


def test_a_report_inside_the_output_appears_only_with_it(tmp_path, model):
    options = {"output": tmp_path / "q", "report": tmp_path / "q/card.md"}
    assert "not written" in qconvert.quantize(model, "nvfp4", max_error=0.01, **options)["notes"][-1]
    assert qconvert.quantize(model, "nvfp4", **options)["passed"] and (tmp_path / "q/card.md").exists()


@pytest.mark.parametrize("report", ["r.pdf", "model/config.json", "q/config.json", "model/config.json/r.md"])
def test_a_bad_report_path_is_refused_before_any_work(tmp_path, model, report):
    with pytest.raises(qconvert.InputError, match="--report"):
        qconvert.quantize(model, "nvfp4", output=tmp_path / "q", report=tmp_path / report)
    assert list(tmp_path.iterdir()) == [model]
