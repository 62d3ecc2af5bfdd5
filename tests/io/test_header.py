import json
import random

import pytest

from qconvert.errors import InputError
from qconvert.io.header import Tensor, Tensors, read_header
from qconvert.io.header_writer import file_size, write_header

NAMES = ["a", "é", 'quo"te', "back\\slash", "new\nline", "😀", "dtype", "shape", "data_offsets"]


def read(head, size):
    return read_header("file", "file", size, lambda offset, count: head[offset : offset + count])


def framed(text):
    return len(text).to_bytes(8, "little") + text.encode()


@pytest.mark.parametrize("seed", range(40))
def test_a_header_reads_back_and_has_the_size_that_was_foretold(seed):
    chance, metadata = random.Random(seed), {"note": "é:\n" * seed}
    groups = [
        Tensors(
            [f"{name}{group or ''}" for name in chance.sample(NAMES, chance.randrange(len(NAMES)))],
            chance.choice(["F32", "BF16", "U8", "F8_E4M3"]),
            tuple(chance.choices([0, 1, 5, 10, 100, 999], k=chance.randrange(4))),
        )
        for group in range(chance.randrange(5))
    ]
    tensors = {name: Tensor(name, dtype, shape) for names, dtype, shape in groups for name in names}
    head, size = write_header("file", groups, metadata)
    assert (head, size) == write_header("file", tensors.values(), metadata)
    assert file_size("file", groups, metadata) == size
    shard = read(head, size)
    assert (shard.tensors, shard.metadata) == (tensors, metadata)
    listed = json.loads(head[8:])
    assert shard.offsets == {name: len(head) + listed[name]["data_offsets"][0] for name in tensors}


@pytest.mark.parametrize("second", ["[true]", "[1.0]", '"1"', "{}", "[[1]]"])
def test_a_shape_that_only_equals_an_earlier_one_is_malformed(second):
    head = framed(
        '{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
        f'"b":{{"dtype":"U8","shape":{second},"data_offsets":[1,2]}}}}'
    )
    with pytest.raises(InputError, match="entry for b is malformed"):
        read(head, len(head) + 2)


def test_entries_and_their_keys_come_in_any_order_and_a_key_has_one_value():
    entries = '"b":{"data_offsets":[1,2],"shape":[1],"dtype":"I8"},"a":{"shape":[],"dtype":"U8","data_offsets":[0,1]%s}'
    head = framed("{" + entries % "" + "}")
    assert list(read(head, len(head) + 2).tensors.values()) == [("a", "U8", ()), ("b", "I8", (1,))]
    head = framed("{" + entries % ',"dtype":"I8"' + "}")
    with pytest.raises(InputError, match="'dtype' has two different values"):
        read(head, len(head) + 2)
