"""Making, reading and damaging checkpoints with the safetensors library, and decoding ours without qconvert."""

import json
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TINY_LLAMA = Path(__file__).parent.parent / "fixtures" / "tiny-llama"
CORE = ["int8-row", "fp8-tensor", "fp8-token", "fp8-group128", "fp8-block128", "nvfp4"]
INDEX = "model.safetensors.index.json"
Q, K, V, OUT = (f"model.layers.0.self_attn.{name}_proj" for name in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
}


def normal(*shape, seed=0, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).to(dtype)


def save_folder(folder, shards, config=CONFIG):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def llama(folder, hidden=128, inner=256, seed=0):
    """One layer. The v projection lies in another shard than q and k, and has the largest values."""
    shapes = {
        Q: (hidden, hidden),
        K: (128, hidden),
        "model.embed_tokens": (64, hidden),
        OUT: (hidden, hidden),
        V: (128, hidden),
    }
    shapes |= {GATE: (inner, hidden), UP: (inner, hidden), DOWN: (hidden, inner), "model.norm": (hidden,)}
    items = [
        (f"{name}.weight", normal(*shape, seed=seed + n) * {K: 2, V: 4}.get(name, 1))
        for n, (name, shape) in enumerate(shapes.items())
    ]
    save_folder(folder, [dict(items[:4]), dict(items[4:])])
    (folder / "tokenizer.json").write_text("{}")
    return folder


def one_weight(folder, values):
    save_file({f"{DOWN}.weight": values}, folder / "weight.safetensors")
    return folder / "weight.safetensors"


def load(path):
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def contents(path, skip=()):
    """Every file's bytes, without the stage."""
    if path.is_file():
        return {"": path.read_bytes()}
    files = (file for file in path.rglob("*") if file.is_file() and file.name not in skip)
    return {
        name: file.read_bytes() for file in files if "qconvert-partial" not in (name := str(file.relative_to(path)))
    }


def shard_bytes(path):
    return contents(path, skip=("qconvert-report.json",))


@contextmanager
def editing(folder, keep_digests=False):
    """Change a folder's tensors in a dict; each goes back to its shard, and the index follows.

    Digests are dropped, since they would catch every change before any other check had to.
    """
    files = sorted(folder.glob("*.safetensors"))
    homes = {name: file for file in files for name in load_file(file)}
    tensors = load(folder)
    yield tensors
    for file in files:
        with safe_open(file, "pt") as held:
            metadata = held.metadata()
        if metadata and "qconvert" in metadata and not keep_digests:
            stamp = {key: value for key, value in json.loads(metadata["qconvert"]).items() if key != "digests"}
            metadata["qconvert"] = json.dumps(stamp)
        save_file(
            {name: t.contiguous() for name, t in tensors.items() if homes.setdefault(name, files[0]) == file},
            file,
            metadata,
        )
    if (folder / INDEX).exists():
        (folder / INDEX).write_text(
            json.dumps({"metadata": {}, "weight_map": {name: homes[name].name for name in tensors}})
        )


@contextmanager
def editing_json(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def int8_codes(tensors, module):
    """An int8 weight's signed codes. Stored with weights only, they are four to an int32, each raised by 128."""
    if f"{module}.weight" in tensors:
        return tensors[f"{module}.weight"]
    rows, columns = tensors[f"{module}.weight_shape"].tolist()
    packed = tensors[f"{module}.weight_packed"]
    shifted = torch.stack([packed >> shift for shift in (0, 8, 16, 24)], dim=-1)
    raised = (shifted & 255).reshape(rows, 4 * packed.shape[1])
    return (raised[:, :columns] - 128).to(torch.int8)


def decode(tensors, module, scheme):
    """A core scheme's compressed-tensors weight in FP32, by torch's and ml_dtypes' own casts."""
    scale = tensors[f"{module}.weight_scale"].float()
    if scheme == "nvfp4":
        packed = tensors[f"{module}.weight_packed"].numpy()
        nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        codes = torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
        return codes * (scale / tensors[f"{module}.weight_global_scale"]).repeat_interleave(16, 1)
    if scheme == "int8-row":
        return int8_codes(tensors, module).float() * scale
    codes = tensors[f"{module}.weight"].float()
    if scheme == "fp8-block128":
        scale = scale.repeat_interleave(128, 0)[: len(codes)]
    if scheme.endswith("128"):
        scale = scale.repeat_interleave(128, 1)[:, : codes.shape[1]]
    return codes * scale


def relative_error(reference, candidate):
    return ((reference.double() - candidate.double()).norm() / reference.double().norm()).item()


def codes_of(record):
    return {finding["code"] for finding in record["findings"] if finding["severity"] == "error"}
