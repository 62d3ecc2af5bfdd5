"""Seeded damage to headers, configs and indexes: a clear error or a right answer, and never a traceback."""

import json
import random
import shutil

import pytest
from safetensors import SafetensorError, safe_open

import qconvert
from qconvert.inputs.locate import open_checkpoint
from tests import checkpoints
from tests.sweeps import sample

ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**40,
    1.5,
    "",
    "x",
    "re:(",
    "F4",
    "I8",
    "U8",
    "F8_E8M0",
    "F16",
    "I16",
    [],
    [0],
    [1, 1],
    [[1]],
    {},
    {"a": 1},
]


def mutate(node, rng):
    """Replace, remove or rename one entry, at a random depth."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    child = node[key]
    if isinstance(child, dict | list) and child and rng.random() < 0.85:
        mutate(child, rng)
    elif isinstance(child, str) and child.startswith('{"') and rng.random() < 0.85:
        node[key] = json.dumps(mutate(json.loads(child), rng))
    elif (choice := rng.random()) < 0.15:
        del node[key]
    elif choice < 0.25 and isinstance(node, dict):
        node[rng.choice([key + "_scale", key.rpartition(".")[0], key[:-1], key + ".weight"])] = node.pop(key)
    else:
        node[key] = child[::-1] if isinstance(child, list) and choice < 0.5 else rng.choice(ODD)
    return node


def damage(path, rng):
    data = path.read_bytes()
    if path.suffix == ".json":
        path.write_text(json.dumps(mutate(json.loads(data), rng)))
        return
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.25:
        at = rng.randrange(end)
        path.write_bytes(data[:at] + bytes([rng.choice([*b'0189"[,. ', rng.randrange(256)])]) + data[at + 1 :])
    else:
        text = json.dumps(mutate(json.loads(data[8:end]), rng)).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def test_our_header_reader_agrees_with_the_library(tmp_path, model):
    rng, path, accepted = random.Random(0), tmp_path / "x.safetensors", 0
    for _ in range(600):
        shutil.copy(model / "model-00001-of-00002.safetensors", path)
        damage(path, rng)
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                theirs = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
        except SafetensorError:
            theirs = None
        try:
            ours = {name: (tensor.dtype, list(tensor.shape)) for name, tensor in open_checkpoint(path).tensors.items()}
        except qconvert.InputError:
            ours = None
        assert ours == theirs
        accepted += ours is not None
    assert 30 < accepted < 570


@sample(3)
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        (None, None),
        ("nvfp4", None),
        ("int4-group32-asym", None),
        ("fp8-block128", "fp8"),
        ("nvfp4", "modelopt"),
        ("nvfp4", "comfyui"),
    ],
)
def test_a_mutated_checkpoint_converts_soundly_or_is_refused(tmp_path, scheme, layout):
    clean, rng, converted = (
        checkpoints.llama(tmp_path / "model", hidden=32, inner=64),
        random.Random(f"{scheme}{layout}"),
        0,
    )
    if scheme:
        qconvert.quantize(clean, scheme, layout=layout, output=(clean := tmp_path / "quantized"))
    for number in range(40):
        case, out = shutil.copytree(clean, tmp_path / f"case{number}"), tmp_path / f"out{number}"
        if rng.random() < 0.5:
            (case / checkpoints.INDEX).unlink()
        damage(rng.choice([case / "config.json", *sorted(case.glob("model*"))]), rng)
        for verb in (qconvert.inspect, qconvert.verify, lambda path: qconvert.quantize(path, "int8-row", output=out)):  # noqa: B023
            try:
                json.dumps(verb(case), allow_nan=False)
            except qconvert.InputError as error:
                assert len(str(error)) > 20  # noqa: PT017
        if out.exists():
            converted += 1
            assert qconvert.verify(out, case)["passed"]
    assert converted
