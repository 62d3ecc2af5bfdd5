"""Small checkpoints made by hand, and what qconvert makes of them."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.inputs.locate import open_checkpoint
from qconvert.layouts.common.reader_and_writer import Hints
from qconvert.layouts.reading import read_checkpoint

FOREIGN = Path(__file__).parents[2] / "fixtures" / "foreign"
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def seeded(*shape):
    return torch.Generator().manual_seed(hash(shape) % 2**32)


def fp8(*shape, dtype=E4M3):
    return (torch.randn(shape, generator=seeded(*shape)) * 8).to(dtype)


def scales(*shape):
    return torch.rand(shape, generator=seeded(*shape)) * 4 + 0.25


def raw(*shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=seeded(*shape)).to(torch.uint8)


def exponents(*shape):
    return raw(*shape, low=120, high=131)


def powers(stored):
    return torch.exp2(stored.view(torch.uint8).float() - 127)


def fp4_values(pairs):
    pairs = pairs.view(torch.uint8).long()
    return torch.stack([E2M1[pairs & 15], E2M1[pairs >> 4]], -1).flatten(-2)


def scaled(values, grid, height, width):
    rows, columns = values.shape[-2:]
    return (
        values.float() * grid.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    )


def marker(**entry):
    return torch.tensor(list(json.dumps(entry).encode()), dtype=torch.uint8)


def save(parent, *shards, quantization=None, config=None, metadata=None, documents=()):
    folder = Path(tempfile.mkdtemp(dir=parent))
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]
    for name, tensors in zip(names, shards, strict=True):
        save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, folder / name, metadata)
    documents = dict(documents)
    if len(shards) > 1:
        homes = {key: name for name, tensors in zip(names, shards, strict=True) for key in tensors}
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
    if quantization or config:
        documents["config.json"] = {**(config or {}), **({"quantization_config": quantization} if quantization else {})}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def load(path):
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def decode(path, scratch=None, **options):
    output = Path(tempfile.mkdtemp(dir=scratch or path.parent)) / ("out.safetensors" if path.is_file() else "out")
    record = qconvert.dequantize(path, output=output, dtype="float32", device="cpu", **options)
    assert record["passed"], record["findings"]
    return load(output)


def quantize(source, output, **options):
    record = qconvert.quantize(source, output=output, device="cpu", **options)
    assert record["passed"], record["findings"]
    return output


def read(path, **hints):
    return read_checkpoint(open_checkpoint(path), Hints(**hints))


def problems(path):
    """What `verify` objects to, as text."""
    findings = qconvert.verify(path, device="cpu")["findings"]
    return "\n".join(f"{finding['subject']}: {finding['problem']}" for finding in findings)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values.float(), rtol=0, atol=0, msg=lambda text, n=name: f"{n}: {text}")


def assert_same_bytes(path, other):
    def stored(tensors):
        return {key: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for key, t in tensors.items()}

    assert stored(load(path)) == stored(load(other))


def parts(name):
    """A foreign checkpoint's tensors and quantization config."""
    return load(FOREIGN / name), json.loads((FOREIGN / name / "config.json").read_text())["quantization_config"]
