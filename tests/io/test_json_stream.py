"""Reading the head of a JSON object, against `json.loads` on the whole."""

import io
import json
import random

import pytest

from qconvert.io import json_stream
from qconvert.io.json_stream import InvalidJsonError, JsonStream, ValueTooLongError

VALUES = [None, True, 0, 123456, -1.5e-7, 2.5e300, "", 'a "b" \\ }, \n', [], [1, [2.25]], {"rows": [{"é": None}]}]


@pytest.mark.parametrize("seed", range(20))
def test_members_come_whole_wherever_a_read_ends(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(json_stream, "READ_STEP", chance.randint(1, 9))
    head = {f"key {number}": chance.choice(VALUES) for number in range(40)}
    indent = chance.choice([None, 0, 2])
    for document in (head, head | {"rows": [1], "after": 2}):
        text = json.dumps(document, indent=indent)
        assert JsonStream(io.StringIO(text), limit=1000).members_before("rows") == head


def test_what_follows_the_last_key_is_not_read():
    file = io.StringIO(json.dumps({"a": 1, "rows": list(range(100_000))}))
    assert JsonStream(file, limit=10**9).members_before("rows") == {"a": 1}
    assert file.tell() == json_stream.READ_STEP


@pytest.mark.parametrize("text", ["", "[]", "{", '{"a"', '{"a" 1}', "{1: 2}", '{"a": [1', '{"a": 1', '{"a": oops}'])
def test_a_damaged_object_is_refused(text):
    with pytest.raises(InvalidJsonError):
        JsonStream(io.StringIO(text), limit=1000).members_before("rows")


def test_a_value_past_the_limit_is_refused():
    with pytest.raises(ValueTooLongError):
        JsonStream(io.StringIO(json.dumps({"a": "b" * 100})), limit=50).members_before("rows")
