"""Checkpoints that hold only their headers, which is all that planning reads, and the stored ones of the run."""

import json
import lzma
import shutil
from pathlib import Path

from qconvert.io.header import Tensor
from qconvert.io.header_writer import write_header

STORED = Path(__file__).parents[2] / "fixtures" / "engines" / "sources.json.xz"


def outline_of(folder):
    """A source's config, and each tensor's dtype and shape."""
    with next(folder.glob("*.safetensors")).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    tensors = {name: [entry["dtype"], entry["shape"]] for name, entry in header.items() if "shape" in entry}
    return {"config": json.loads(next(folder.glob("*.json")).read_text()), "tensors": tensors}


def file_names(config):
    return (
        ("model.safetensors", "config.json") if "model_type" in config else ("consolidated.safetensors", "params.json")
    )


def write_hollow(outline, folder):
    weights, _ = file_names(outline["config"])
    tensors = (Tensor(name, dtype, tuple(shape)) for name, (dtype, shape) in outline["tensors"].items())
    head, size = write_header(weights, tensors, {"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / weights).open("wb") as file:
        file.write(head)
        file.truncate(size)
    write_config(outline["config"], folder)
    return folder


def write_config(config, folder):
    """Writes a source's config, and the class that it names if it has code of its own."""
    (folder / file_names(config)[1]).write_text(json.dumps(config))
    if "auto_map" in config:
        shutil.copy(Path(__file__).with_name("configuration_small.py"), folder)


def read_outlines():
    return json.loads(lzma.decompress(STORED.read_bytes()))


def write_outlines(outlines):
    STORED.write_bytes(lzma.compress(json.dumps(dict(sorted(outlines.items()))).encode()))
