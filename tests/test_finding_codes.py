"""The catalogue of findings, held to the docs and to the code that uses it."""

import json
import pickle
import re
from pathlib import Path

import pytest

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode

ROOT = Path(__file__).parents[1]


def table_rows(heading: str) -> list[list[str]]:
    """Returns the cells of the first table under this heading of docs/verify.md, without its header."""
    section = (ROOT / "docs/verify.md").read_text().partition(f"\n## {heading}\n")[2]
    table = next(block for block in section.strip().split("\n\n") if block.startswith("|"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_docs_list_every_code_as_the_catalogue_has_it():
    expected = [[f"`{code}`", code.facts.severity, code.facts.meaning] for code in FindingCode]
    assert table_rows("Finding codes") == expected


@pytest.mark.parametrize(("heading", "column"), [("With no source", -1), ("In the engine", 0)])
def test_the_other_tables_name_only_codes_of_the_catalogue(heading, column):
    cells = " ".join(row[column] for row in table_rows(heading))
    named = {name for name in re.findall("`(.*?)`", cells) if not name.startswith("--")}
    assert named and named <= set(FindingCode)


def test_every_code_is_used():
    source = "".join(path.read_text() for path in (ROOT / "qconvert").rglob("*.py"))
    assert set(re.findall(r"FindingCode\.([A-Z0-9_]+)", source)) == set(FindingCode.__members__)


def test_a_finding_survives_json_and_pickling():
    finding = Finding(FindingCode.FLUSHED, "a.weight", "problem", "effect", "mend")
    entry = finding.to_json()
    assert entry["code"] == "flushed" and entry["severity"] == "warning"
    assert {type(value) for value in entry.values()} == {str}
    from_json = Finding.from_json(json.loads(json.dumps(entry)))
    unpickled = pickle.loads(pickle.dumps(BrokenCheckpointError(finding))).finding
    assert from_json == unpickled == finding
    assert from_json.code is unpickled.code is FindingCode.FLUSHED


def test_an_unknown_code_is_refused():
    with pytest.raises(ValueError, match="no-such-code"):
        Finding.from_json({"code": "no-such-code", "subject": "", "problem": "", "effect": "", "mend": ""})
