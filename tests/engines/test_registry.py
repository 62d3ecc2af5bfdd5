"""An engine is one folder and one line of the registry, so the planner and the description of a model name none."""

import ast
import re
from pathlib import Path

import pytest

import qconvert
from qconvert.engines import ENGINES

PACKAGE = Path(qconvert.__file__).parent
# These two also define the architectures, which is what models/ describes.
LIBRARIES = ("transformers", "diffusers")
ENGINE_NAME = re.compile("|".join(name for name in ENGINES if name not in LIBRARIES), re.IGNORECASE)


def code_of(path):
    """Returns a module's code without comments, docstrings and regular expressions, which match other people's text."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "re.compile":
            node.args = []
    return ast.unparse(tree)


@pytest.mark.parametrize("folder", ["models", "plan"])
def test_no_code_names_an_engine(folder):
    paths = sorted((PACKAGE / folder).rglob("*.py"))
    assert paths
    assert [path.name for path in paths if ENGINE_NAME.search(code_of(path))] == []


@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_lies_in_the_folder_of_its_name(name):
    engine = ENGINES[name]
    assert type(engine).__module__ == f"qconvert.engines.{name}.engine"
    runner = PACKAGE / "engines" / name / "runner.py"
    assert engine.runner == (runner if runner.exists() else None)
