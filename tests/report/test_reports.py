import csv
import json
import shutil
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


def asking_for_reports(folder):
    return [word for form in FORMS for word in ("--report", folder / f"r.{form}")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["quantize", TINY_LLAMA, "-s", "nvfp4", "--layout", "modelopt", "--target", "transformers"], "is not met"),
        (["quantize", TINY_LLAMA, "--target", "tensorrt"], "tensorrt"),
        (["dequantize", TINY_LLAMA], "nothing to dequantize"),
        (["convert", TINY_LLAMA / "absent"], "does not exist"),
        (["verify", TINY_LLAMA, "--max-error", "1"], "needs --against"),
        (["compare", TINY_LLAMA, "--against", TINY_LLAMA / "absent"], "does not exist"),
    ],
)
def test_a_refusal_has_its_reports(tmp_path, cli, arguments, cause):
    assert cli(*arguments, *asking_for_reports(tmp_path))[0] == 2
    assert all(cause in (tmp_path / f"r.{form}").read_text() for form in FORMS)
    record = json.loads((tmp_path / "r.json").read_text())
    jsonschema.validate(record, SCHEMA)
    assert not record["passed"] and record["error"]["status"] == 2
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"
    assert not any(str(TINY_LLAMA.parent) in (tmp_path / f"r.{form}").read_text() for form in ("md", "html"))


@pytest.mark.parametrize("flags", [{"min_quantized": 1}, {"dry_run": True}])
def test_a_tensor_that_was_not_read_has_not_passed(tmp_path, flags):
    reports = [tmp_path / "r.xml", tmp_path / "r.csv"]
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=tmp_path / "q", report=reports, **flags)
    tensors = [case for case in ElementTree.parse(reports[0]).iter("testcase") if case.get("name") != "checkpoint"]
    assert len(tensors) == 29 and all(case.find("skipped") is not None for case in tensors)
    assert "True" not in {row["passed"] for row in csv.DictReader(reports[1].open())}


@pytest.mark.parametrize("way", ["itself", "symbolic link", "hard link"])
@pytest.mark.parametrize(
    ("flag", "named", "file"),
    [
        ("--baseline", "old.json", "old.json"),
        ("--adapter", "lora", "lora/adapter_config.json"),
        ("--adapter", "lora/adapter_model.safetensors", "lora/README.md"),
        ("--text", "text.md", "text.md"),
        ("--no-such-flag", "text.md", "text.md"),
    ],
)
def test_no_report_lands_on_an_input(tmp_path, cli, flag, named, file, way):
    report = path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    content = '{"schema_version": 1}' if flag == "--baseline" else "mine"
    path.write_text(content)
    if way != "itself":
        report = tmp_path / f"link{path.suffix}"
        report.symlink_to(path) if way == "symbolic link" else report.hardlink_to(path)
    status, _, err = cli("verify", TINY_LLAMA, "--against", TINY_LLAMA, flag, tmp_path / named, "--report", report)
    assert status == 2 and ("would replace" in err or flag == "--no-such-flag") and path.read_text() == content


def test_pages_and_the_stored_report_name_no_local_folder(tmp_path, cli):
    home = tmp_path / "Ann Lee"
    source = shutil.copytree(TINY_LLAMA, home / "model")
    outputs = [home / "a/out", home / "b/out"]
    runs = [["quantize", source, "-s", "fp8-token", "-o", output] for output in outputs]
    runs += [["quantize", source, "-s", "nvfp4", "-o", outputs[0], "--dry-run"]]
    runs += [["compare", *outputs, "--against", source], ["verify", outputs[0], "--against", source]]
    for arguments in runs:
        if arguments[0] == "compare":
            next(outputs[0].glob("*.safetensors")).write_text("broken")
        assert cli(*arguments, *asking_for_reports(tmp_path))[0] in (0, 1)
        for path in (tmp_path / "r.md", tmp_path / "r.html", outputs[0] / "qconvert-report.json"):
            assert "Lee" not in path.read_text() and str(tmp_path) not in path.read_text()
        assert arguments[0] != "compare" or "| b/out |" in (tmp_path / "r.md").read_text()


def test_a_baseline_is_in_the_command_and_its_finding_reads_plainly(tmp_path, cli):
    qconvert.quantize(TINY_LLAMA, "fp8-token", output=tmp_path / "fp8")
    qconvert.quantize(TINY_LLAMA, "nvfp4", output=tmp_path / "nvfp4")
    flags = ["--against", TINY_LLAMA, "--baseline", tmp_path / "fp8", "--report", tmp_path / "r.html"]
    status, _, err = cli("verify", tmp_path / "nvfp4", *flags)
    assert status == 1 and "error: all weights:" in err and "--baseline fp8" in (tmp_path / "r.html").read_text()
