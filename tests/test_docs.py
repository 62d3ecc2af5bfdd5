"""The manual's examples run, in order, in a folder that holds `model/`. Those that need a network are only parsed."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import qconvert
from benchmarks.checkpoints import adapter
from qconvert import defaults
from qconvert.cli.commands import cli as group
from tests.checkpoints import TINY_LLAMA
from tests.sweeps import IS_WHOLE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FEW_TOKENS = 128  # Sampling the default number would take most of a minute.
RUN_BY_MAKE = ("new-model.md",)  # which needs a real engine
REMOTE = re.compile(r"(?<!--card )(HuggingFaceTB|ibm-granite)/|\borg/|--ray|--push-to-hub")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    shutil.copytree(TINY_LLAMA, tmp_path / "model")
    if " pipeline/" in page.read_text():
        from tools.tiny_pipelines import save_pipeline

        save_pipeline("flux", tmp_path / "pipeline")
    if "--adapter run/" in page.read_text():
        adapter(tmp_path / "run", TINY_LLAMA, rank=4)
    if "chats.jsonl" in page.read_text():
        (tmp_path / "chats.jsonl").write_text(json.dumps({"text": "A chat would need a chat template. " * 20}) + "\n")
    if "examples/" in page.read_text():
        (tmp_path / "model/examples").mkdir()
        (tmp_path / "model/examples/chat.py").write_text("print('hello')\n")
        (tmp_path / "model/README_zh.md").write_text("# 模型\n", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for default in ("CALIBRATE_TOKENS", "LOGITS_TOKENS", "METHOD_TOKENS"):
        monkeypatch.setattr(defaults, default, FEW_TOKENS)
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
        elif language == "toml":
            Path(block.split()[1]).write_text(block)
        for command in re.findall(r"^(?: +- (?:run: )?)?qconvert (.*)", block.replace("\\\n", ""), re.MULTILINE):
            name, *arguments = shlex.split(command, comments=True)
            # An engine takes ten seconds to start, and each has a test of its own.
            if REMOTE.search(command) or page.name in RUN_BY_MAKE or ("--run" in arguments and not IS_WHOLE):
                assert group.commands[name].make_context(name, arguments)
            else:
                few = ["--tokens", FEW_TOKENS] if name == "calibrate" else []
                status, _, err = cli(name, *arguments, *few)
                assert status == 0, (command, err)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), (file, anchor)


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = (ROOT / "README.md").read_text(), (ROOT / "docs/python.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in qconvert.__all__ if f"`{name}" not in api or not getattr(qconvert, name)] == []
