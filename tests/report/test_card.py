import re
import shutil

import pytest
from huggingface_hub import ModelCard

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA

TEXT = "# Tiny\n\nBy its authors, who wrote {{ this }} and café.\n\n---\n\nAnd this."
CARD = f"---\nlicense: apache-2.0\nlanguage:\n- en\nbase_model: org/older\nown_key: 3\n---\n{TEXT}\n"


@pytest.fixture
def source(tmp_path):
    (shutil.copytree(TINY_LLAMA, tmp_path / "model") / "README.md").write_text(CARD)
    return tmp_path / "model"


def carded(source, name="out", scheme="fp8-token", **flags):
    qconvert.quantize(source, scheme, output=source.parent / name, card="org/tiny", **flags)
    return ModelCard.load(source.parent / name / "README.md")


def test_it_keeps_the_authors_part_and_its_example_runs(source, tmp_path):
    card = carded(source)
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["en"],
        "own_key": 3,
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
    }
    assert card.text.strip().startswith(TEXT) and re.search(r"fp8-token.*21 of 29.*error\*\*: 2\.\d+%", card.text, re.S)
    assert "vllm serve MODEL" in card.text and str(tmp_path) not in card.content
    exec(re.search("```python(.*?)```", card.text, re.DOTALL)[1].replace('"MODEL"', repr(str(tmp_path / "out"))), {})
    again = carded(tmp_path / "out", "again", "nvfp4", layout="modelopt")
    assert (
        again.text.count("## How this model") == 1 and "fp8-token" not in again.text and "```python" not in again.text
    )


def test_a_card_as_windows_saves_it_gives_the_same(source):
    clean = carded(source).content
    (source / "README.md").write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    assert carded(source, "again").content == clean


@pytest.mark.parametrize("content", [None, TEXT])
def test_a_source_with_no_card_or_no_metadata(source, content):
    (source / "README.md").write_text(content) if content else (source / "README.md").unlink()
    card = carded(source)
    assert card.data.base_model == "org/tiny" and card.text.strip().startswith(content or "<!--")


def test_a_bad_card_or_name_is_refused_before_any_work(source):
    with pytest.raises(InputError, match="org/name"):
        qconvert.convert(source, card="tiny", dry_run=True)
    (source / "README.md").write_text("---\nlicense: [\n---\n")
    with pytest.raises(InputError, match=r"README\.md is not a valid model card"):
        carded(source, dry_run=True)
