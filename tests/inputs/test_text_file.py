"""The forms of --text, as data sets are really saved."""

import bz2
import gzip
import json
import lzma
import random
from functools import partial

import pytest

from qconvert import InputError
from qconvert.inputs.text_file import read_text
from qconvert.io import json_stream, limits

gzipped = partial(gzip.compress, mtime=0)  # a timestamp would give each worker other names for the tests

ASKED = {"role": "user", "content": "Why?"}
ANSWERED = {"role": "assistant", "content": "Because."}
SYSTEM = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]
FORMS = {
    "text": ({"id": 3, "text": "Plain words."}, "Plain words."),
    "string": ("Plain words.", "Plain words."),
    "messages": ({"messages": [ASKED, ANSWERED]}, [ASKED, ANSWERED]),
    "parts": ({"messages": [ASKED | {"content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]}, [ASKED]),
    "null fields": ({"text": None, "messages": [ASKED | {"tool_calls": None}, None]}, [ASKED]),
    "sharegpt": ({"system": "Be brief.", "conversations": SHAREGPT}, [SYSTEM, ASKED, ANSWERED]),
    "alpaca": ({"instruction": "Why?", "input": "", "output": "Because."}, [ASKED, ANSWERED]),
    "alpaca with input": (
        {"output": "Because.", "input": "The sky.", "instruction": "Why?"},
        [ASKED | {"content": "Why?\n\nThe sky."}, ANSWERED],
    ),
    "alpaca with no question": ({"instruction": None, "output": "Because."}, "Because."),
    "completion": ({"prompt": "The sky is", "completion": " blue."}, "The sky is blue."),
    "chat completion": ({"prompt": [ASKED], "completion": [ANSWERED]}, [ASKED, ANSWERED]),
    "preference": ({"prompt": "Why?", "chosen": [ASKED, ANSWERED], "rejected": [ASKED]}, [ASKED, ANSWERED]),
}
ROWS = [row for row, _ in FORMS.values()]
CONTENTS = [content for _, content in FORMS.values()]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def contents(name, saved, tokens=1000):
        path = tmp_path / name
        path.write_bytes(saved.encode() if isinstance(saved, str) else saved)
        return [document.content for document in read_text(path, tokens)]

    return contents


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_row(read, form):
    row, content = FORMS[form]
    assert read("rows.jsonl", as_lines([row])) == [content]


FILES = {
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": as_lines(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "nulls.jsonl": as_lines([None, *ROWS[:2], {"text": None}, {}, *ROWS[2:], {"text": " "}]),
    "windows.JSONL": "\ufeff" + as_lines(ROWS).replace("\n", "\r\n\r\n"),
    "rows.jsonl.gz": gzipped(as_lines(ROWS).encode()),
    "rows.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "rows.ndjson.xz": lzma.compress(as_lines(ROWS).encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_documents(read, name):
    assert read(name, FILES[name]) == CONTENTS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table(read, delimiter):
    saved = 'Exported rows\r\nId|Text\r\n1|"Two\nlines, one cell"\r\n\r\n2|\r\n3|Last\r\n'.replace("|", delimiter)
    assert read("rows.csv", saved) == ["Two\nlines, one cell", "Last"]


@pytest.mark.parametrize("seed", range(8))
def test_rows_come_whole_wherever_a_read_ends(read, monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(json_stream, "READ_STEP", generator.randint(1, 40))
    texts = ["a" + "".join(generator.choices('ab "\\\n]},\u00e9\u2028\U0001f600', k=30)) for _ in range(20)]
    rows = [{"score": generator.choice([-1.5e-7, True, None]), "text": each} for each in texts]
    settings = {"ensure_ascii": seed % 2 == 0, "indent": generator.choice([None, 1])}
    assert read("array.json", json.dumps(rows, **settings)) == texts
    assert read("lines.jsonl", "\n".join(json.dumps(row, **settings) for row in rows)) == texts


def test_only_the_start_is_read(read):
    saved = "[" + '{"text": "0123456789"},' * 100 + "this is no JSON"
    assert read("array.json", saved, tokens=1) == ["0123456789"] * 3 + ["01"]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("rows.jsonl", '{"text": "a"}\n{"text": oops}\n{"text": "b"}\n', "line 2 of .* not valid JSON"),
        ("rows.json", '[{"text": "a"},\n', "line 2 of .* not valid JSON"),
        ("rows.jsonl", '\n{"title": "a"}', "line 2 of .* only 'title'"),
        ("rows.jsonl", '{"messages": ["a"]}', "`messages` at line 1 .* not a list of messages"),
        ("rows.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("rows.jsonl", "null\nnull\n", "is empty"),
        ("rows.jsonl.gz", b"not compressed", "cannot be read"),
        ("rows.jsonl.gz", gzipped(b'{"text": "a"}')[:-12], "cannot be read"),
        ("rows.csv", "a,b\n1,2\n", "no header with a column such as `text`"),
        ("rows.parquet", b"PAR1", "JSON Lines"),
        ("rows.txt", "words".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, saved, cause):
    with pytest.raises(InputError, match=cause):
        read(name, saved)


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "CONFIG_BYTES", 100)
    with pytest.raises(InputError, match=r"line 2 of .* past the limit of 100"):
        read("rows.jsonl", as_lines(["a", "b" * 200]))
