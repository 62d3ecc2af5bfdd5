import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, Q, load, normal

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
    assert again.text.count("## How this model") == 1 and "W8A8" not in again.text and "```python" not in again.text
    assert "compare it with the fp8-token checkpoint" in again.text and "usual" not in again.text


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


TYPED = """\
language: [no, en]  # Norwegian
version: 1.10
extra_gated_prompt: >-
  Read this
  first.
# About the licence
license:   'mit'
"""
CLAIMS = """\
library_name: transformers
quantized_by: someone
tags: [chat, "yes", 4-bit, AWQ, onnx, fp8, "base_model:finetune:org/older"]
model-index:
- name: tiny
  results:
  - metrics: [{type: accuracy, value: 0.9, verified: true}]
"""


def front_of(folder):
    return (folder / "README.md").read_text().split("---\n")[1]


@pytest.mark.parametrize("front", [TYPED + CLAIMS, CLAIMS + TYPED])
def test_it_claims_only_what_is_true_and_leaves_the_rest_as_typed(source, tmp_path, front):
    (source / "README.md").write_text(f"---\n{front}---\n{TEXT}")
    data = carded(source).data.to_dict()
    assert TYPED in front_of(tmp_path / "out") and data["tags"] == ["chat", "yes", "fp8"]
    assert data["library_name"] == "transformers" and not {"model-index", "quantized_by"} & data.keys()


def test_scores_travel_only_with_the_values_that_earned_them(source, tmp_path):
    card = f"---\n{TYPED}{CLAIMS[CLAIMS.index('model-index') :]}---\n{TEXT}"
    (source / "README.md").write_text(card)
    qconvert.convert(source, max_shard_size="1GB", output=tmp_path / "resharded")
    assert (tmp_path / "resharded/README.md").read_text() == card
    record = qconvert.quantize(source, "fp8-token", output=tmp_path / "fp8")
    assert (tmp_path / "fp8/README.md").read_text() == f"---\n{TYPED}---\n{TEXT}" and "README.md" in record["notes"][-1]


@pytest.mark.parametrize(
    "front", ["{license: mit, model-index: []}\n", "  license: mit\n", "model-index: [&it mit]\nlicense: *it\n"]
)
def test_other_ways_to_write_yaml(source, front):
    (source / "README.md").write_text(f"---\n{front}---")
    assert carded(source).data.to_dict() == {
        "license": "mit",
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
    }


def test_mlx_output_names_its_library(source):
    (source / "README.md").write_text(f"---\n{CLAIMS}---\n")
    card = carded(source, scheme="int4-group64", target="mlx")
    assert card.data.library_name == "mlx" and "4-bit" in card.data.tags


def test_a_dequantized_model_is_not_called_a_quantized_one(source, tmp_path):
    (source / "README.md").write_text("---\nlicense: mit\nbase_model_relation: quantized\n---\n")
    qconvert.quantize(source, "fp8-token", output=tmp_path / "fp8")
    qconvert.dequantize(tmp_path / "fp8", output=tmp_path / "dense")
    assert "quantized" in front_of(tmp_path / "fp8") and front_of(tmp_path / "dense") == "license: mit\n"


def test_a_cast_is_not_called_quantized(source, tmp_path):
    (source / "README.md").write_text("---\nbase_model_relation: quantized\n---\n")
    qconvert.convert(source, dtype="float16", card="org/tiny", output=tmp_path / "out")
    assert front_of(tmp_path / "out") == "base_model: org/tiny\n"
    assert "cast by qconvert" in (tmp_path / "out/README.md").read_text()


def test_our_section_is_never_stale(source, tmp_path):
    carded(source)
    qconvert.quantize(tmp_path / "out", "int4-group32", output=tmp_path / "int4")
    card = ModelCard.load(tmp_path / "int4/README.md")
    assert "W4A16 (int4-group32)" in card.text and "W8A8" not in card.text and card.data.base_model == "org/tiny"
    qconvert.dequantize(tmp_path / "int4", output=tmp_path / "dense")
    card = ModelCard.load(tmp_path / "dense/README.md")
    assert "dequantized by" in card.text and "W4A16" not in card.text and "base_model_relation" not in card.data
    assert card.text.strip().startswith(TEXT) and card.text.count("qconvert: start") == 1


def test_a_quantized_fine_tune_is_called_one(source, tmp_path):
    adapter = tmp_path / "heron"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    rows, columns = load(source)[f"{Q}.weight"].shape
    factors = {"A": normal(2, columns), "B": normal(rows, 2)}
    tensors = {f"base_model.model.{Q}.lora_{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    qconvert.convert(source, adapter=adapter, card="org/tiny", output=tmp_path / "merged")
    for card in (carded(source, adapter=adapter), carded(tmp_path / "merged", "later")):
        assert card.data["base_model_relation"] == "finetune" and "with the adapter heron merged" in card.text


@pytest.mark.parametrize("base", ["/srv/ann/base model", "../ann/base", "C:/ann/base"])
@pytest.mark.parametrize("flags", [{}, {"card": "org/tiny"}])
def test_a_trainers_card_loses_its_paths(source, tmp_path, base, flags):
    front = f"base_model: {base}\nlibrary_name: peft\ntags:\n- base_model:adapter:{base}\n- lora\n"
    examples = "`docker run -v ~/.cache:/root/.cache`, `curl localhost/v1/models` and /path/to/model"
    text = f"A version of [{base}](https://huggingface.co/{base}) on /home/ann/rows.jsonl, in {source}. {examples}"
    (source / "README.md").write_text(f"---\n{front}---\n{text}")
    qconvert.quantize(source, "fp8-token", output=tmp_path / "out", **flags)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert "ann/" not in card.content and str(tmp_path) not in card.content and examples in card.text
    assert (card.data.base_model, card.data.library_name, card.data.tags) == (
        flags.get("card"),
        "transformers",
        ["lora"],
    )
