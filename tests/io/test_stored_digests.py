import base64
import hashlib
import json
import random
import shutil
import struct

import pytest

import qconvert
from qconvert.backends.base import Backend
from qconvert.runtime import tile_digests
from tests import checkpoints
from tests.checkpoints import CORE, codes_of


def split(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join(path, header, data):
    head = json.dumps(header).encode()
    path.write_bytes(len(head).to_bytes(8, "little") + head + data)


def as_documented(data):
    keys = struct.unpack("<1024I", hashlib.shake_128(b"qconvert").digest(4096))
    total = 0
    for page in range(-(-len(data) // 4096)):
        x = (page + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        words = struct.unpack("<1024I", data[4096 * page :][:4096].ljust(4096, b"\0"))
        total += sum(word * (key | 1) for word, key in zip(words, keys, strict=True)) * (x ^ x >> 31 | 1)
    return total % 2**64


def short(text):
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


@pytest.fixture
def source(tmp_path):
    return checkpoints.llama(tmp_path / "source")


@pytest.mark.parametrize(
    ("scheme", "layout"), [("int8-row", None), ("int4-group32-asym", None), ("nvfp4", "comfyui"), ("nvfp4", "dense")]
)
def test_the_stored_digests_are_as_documented_however_the_work_is_cut(tmp_path, source, monkeypatch, scheme, layout):
    monkeypatch.setattr(Backend, "tile_values", 100 * 128)
    monkeypatch.setattr(tile_digests, "CALL_BYTES", 5001)
    qconvert.quantize(source, scheme, layout=layout, output=tmp_path / "q", threads=3)
    header, data = split(next((tmp_path / "q").glob("*.safetensors")))
    stored = base64.b64decode(json.loads(header.pop("__metadata__")["qconvert"])["digests"])
    expected = {
        short(name): as_documented(data[slice(*entry["data_offsets"])])
        ^ int.from_bytes(short(f"{entry['dtype']}{entry['shape']}"), "little")
        for name, entry in header.items()
    }
    assert list(struct.iter_unpack("<8sQ", stored)) == sorted(expected.items())


@pytest.mark.parametrize("scheme", CORE)
def test_any_flipped_bit_names_its_tensor_with_no_source(tmp_path, source, scheme):
    qconvert.quantize(source, scheme, output=tmp_path / "q")
    shard, chance = next((tmp_path / "q").glob("*.safetensors")), random.Random(scheme)
    header, data = split(shard)
    for name in chance.sample(sorted(name for name in header if name[0] != "_" and "shape" not in name), 6):
        damaged = bytearray(data)
        damaged[chance.randrange(*header[name]["data_offsets"])] ^= 1 << chance.randrange(8)
        join(shard, header, damaged)
        record = qconvert.verify(tmp_path / "q")
        assert not record["passed"] and [f["subject"] for f in record["findings"] if f["code"] == "digest"] == [name]


def test_a_header_that_has_changed_is_damage_too(tmp_path, source):
    qconvert.quantize(source, "fp8-token", output=tmp_path / "q")
    shard = next((tmp_path / "q").glob("*.safetensors"))
    header, data = split(shard)
    name = next(name for name, entry in header.items() if entry.get("dtype") == "BF16" and "scale" not in name)
    join(shard, header | {name: header[name] | {"dtype": "F16"}}, data)
    assert [f["subject"] for f in qconvert.verify(shard)["findings"]] == [name]
    join(shard, {key.replace(name, "renamed"): entry for key, entry in header.items()}, data)
    assert [(f["code"], f["subject"]) for f in qconvert.verify(shard)["findings"]] == [("digest", shard.name)]
    join(shard, header | {"__metadata__": {"qconvert": '{"version":1,"digests":"AAAA"}'}}, data)
    assert codes_of(qconvert.verify(shard)) == {"broken-file"}


def test_a_conversion_does_not_give_a_damaged_source_fresh_digests(tmp_path, source):
    qconvert.quantize(source, "int8-row", output=tmp_path / "q")
    shard = next((tmp_path / "q").glob("*.safetensors"))
    header, data = split(shard)
    join(shard, header, data[:-1] + bytes([data[-1] ^ 1]))
    assert codes_of(qconvert.dequantize(tmp_path / "q", output=tmp_path / "back")) == {"digest"}
    assert not (tmp_path / "back").exists()
    assert qconvert.dequantize(tmp_path / "q", output=tmp_path / "back", waive="digest")["passed"]


def test_metadata_that_imitates_the_stamp_is_left_as_it_is(tmp_path, source):
    header, data = split(next(source.glob("*.safetensors")))
    decoy = {'a,"qconvert': '{"version":1,"digests":"AAAA"}', "b": ',"qconvert":"{\\"version\\":1,\\"digests\\":\\"A'}
    join(tmp_path / "one.safetensors", header | {"__metadata__": decoy}, data)
    output = tmp_path / "q.safetensors"
    qconvert.quantize(tmp_path / "one.safetensors", "fp8-token", output=output)
    assert decoy.items() <= split(output)[0]["__metadata__"].items()
    assert qconvert.verify(shutil.copy(output, tmp_path / "renamed.safetensors"))["passed"]
