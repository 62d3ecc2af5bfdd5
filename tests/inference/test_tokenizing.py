"""What a result is judged on played no part in fitting it."""

import json
import shutil

import pytest

import qconvert
from qconvert.inference.tokenizing import encode, encode_dataset, encode_held_out
from qconvert.inputs.text_file import Document
from qconvert.pipeline import read
from qconvert.plan.request import Dataset


def words(numbers):
    return " ".join(map(str, numbers))


ROWS = [range(start, start + 30) for start in range(10, 310, 30)]


@pytest.mark.parametrize(
    ("rows", "tokens", "held_out", "fitted"),
    [
        (ROWS, 100, range(10, 130), range(130, 230)),  # enough for both, in whole rows
        (ROWS, 1000, range(10, 70), range(70, 310)),  # a fifth of a short file
        ([range(10, 310)], 1000, range(10, 70), range(70, 310)),  # a plain text is cut
        ([*ROWS, ROWS[0]], 1000, range(10, 100), range(100, 310)),  # a row that comes twice
    ],
)
def test_no_held_out_row_is_fitted_to(llama, rows, tokens, held_out, fitted):
    checkpoint = read(llama, {})[0].checkpoint
    dataset = Dataset([Document("", words(row)) for row in rows], tokens, 0, False, held_out_tokens=100)
    assert encode_held_out(checkpoint, dataset).body == list(held_out)
    assert encode_dataset(checkpoint, dataset).body == list(fitted)


def test_gptq_is_gated_on_held_out_rows_and_the_card_says_so(llama, tmp_path):
    text = tmp_path / "rows.jsonl"
    text.write_text("".join(json.dumps({"text": words(row)}) + "\n" for row in ROWS))
    options = {"method": "gptq", "text": text, "max_kl": 1, "card": "org/base", "output": tmp_path / "out"}
    summary = qconvert.quantize(llama, "nvfp4", activations="static", layout="modelopt", **options)["summary"]
    assert (summary["method"]["tokens"], summary["logits"]["tokens"]) == (240, 59)
    assert summary["logits"]["text"] == {"kind": "held-out", "name": "rows.jsonl"}
    assert "rows.jsonl" in (tmp_path / "out/README.md").read_text()


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_any_day(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ strftime_now('%m %d %H') }} {{ messages[0].content }}")
    chat = Document("", [{"role": "user", "content": "7"}])
    assert encode(read(source, {})[0].checkpoint, [chat], False).body == [12, 31, 0, 7]
