"""The file of `--reference`, which keeps a source's run so that later comparisons need not repeat it.

It is a safetensors file. Its tensors are the token ids, the run's outputs and a sketch of each layer's. Its metadata
has digests of the source and of the text, by which a run of any other is refused.
"""

import hashlib
import json
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from qconvert.backends.select import Device
from qconvert.errors import InputError
from qconvert.inference.model_run import ModelRun
from qconvert.io.json_documents import Json, parse_object
from qconvert.io.system import write_atomically
from qconvert.plan.files.sharding import batches
from qconvert.plan.source import StoredModel
from qconvert.plan.verification import BATCH_BYTES
from qconvert.runtime.pool import Pool
from qconvert.runtime.tile_digests import digest_tensors

KEY = "qconvert_reference"  # in the file's metadata
VERSION = 1
_SKETCH_PREFIX = "sketch."
# These say where and by what a config was saved, and nothing of the model.
_INCIDENTAL_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_MEND = "Name another file, or delete this one to have it made again"


class Reference(NamedTuple):
    """A source's run, and what it was a run of."""

    source_digest: str
    # What the source was given: the `kind` of text, a `digest` of it, and the `tokens` and `sequence_length` asked for.
    text: Json
    sequences: list[Tensor]  # of token ids; none for a model that is no decoder
    run: ModelRun


def source_digest(source: StoredModel, threads: int) -> str:
    """Returns a digest of all that a source's run depends on: its weights, its config, its code and any adapter."""
    checkpoint = source.checkpoint
    origin = checkpoint.origin
    config = {key: value for key, value in checkpoint.config.items() if key not in _INCIDENTAL_CONFIG_KEYS}
    facts: list[object] = [config, source.reading.stamp.adapters]
    if origin.is_local:
        code_files = sorted(file for file in origin.files if file.endswith(".py") and "auto_map" in config)
        facts.append([hashlib.sha256(origin.read(file, 0, origin.files[file])).hexdigest() for file in code_files])
        facts.append(_tensor_digests(source, threads))
    else:  # a commit says as much, and nothing need be downloaded
        facts.append([origin.name, origin.revision, origin.subfolder])
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _tensor_digests(source: StoredModel, threads: int) -> Json:
    """Reads every tensor, and returns its dtype, shape and digest by its name."""
    checkpoint = source.checkpoint
    extents = [checkpoint.extent(name) for name in checkpoint.tensors]
    extent_batches = list(batches(extents, lambda extent: extent.size, BATCH_BYTES))
    digests: dict[str, int] = {}
    with Pool(Device("cpu", "", threads)) as pool, closing(checkpoint.origin.stream(extent_batches, None)) as stores:
        for batch, store in zip(extent_batches, stores, strict=True):
            digests |= digest_tensors(pool, store, [extent.name for extent in batch])
    return {name: [tensor.dtype, tensor.shape, digests[name]] for name, tensor in checkpoint.tensors.items()}


def write_reference(path: Path, reference: Reference) -> None:
    """Writes the file, which appears whole or not at all."""
    run = reference.run
    tensors = {"outputs": run.outputs.contiguous()}
    if reference.sequences:
        tensors["ids"] = torch.cat(reference.sequences)
        tensors["lengths"] = torch.tensor([len(sequence) for sequence in reference.sequences])
    tensors |= {_SKETCH_PREFIX + name: sketch for name, sketch in run.sketches.items()}
    description = {
        "version": VERSION,
        "source_digest": reference.source_digest,
        "text": reference.text,
        "layers": list(run.sketches),
        "has_logits": run.has_logits,
        "tensor_digest": _digest_of(tensors),
    }
    write_atomically(path, save(tensors, metadata={KEY: json.dumps(description)}))


def read_reference(path: Path) -> Reference:
    """Reads the file. Raises InputError if it is of another kind, of a later version, or damaged."""
    label = f"--reference {path}"
    try:
        with safe_open(path, "pt") as file:
            description = _description(file.metadata(), label)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if description["tensor_digest"] != _digest_of(tensors):
            raise InputError(f"{label} is damaged: its tensors are not those that were written. {_MEND}.")
        sequences = list(tensors["ids"].split(tensors["lengths"].tolist())) if "ids" in tensors else []
        sketches = {name: tensors[_SKETCH_PREFIX + name] for name in description["layers"]}
        run = ModelRun(tensors["outputs"], sketches, bool(description["has_logits"]))
        text = {key: description["text"][key] for key in ("kind", "digest", "tokens", "sequence_length")}
        return Reference(description["source_digest"], text, sequences, run)
    except (SafetensorError, OSError, KeyError, TypeError) as error:
        raise InputError(f"{label} cannot be read as a source's run ({error}). {_MEND}.") from None


def _description(metadata: dict[str, str] | None, label: str) -> Json:
    if not metadata or KEY not in metadata:
        raise InputError(f"{label} is not a source's run that qconvert wrote. Name another file.")
    description = parse_object(metadata[KEY], label)
    if description.get("version") != VERSION:
        raise InputError(f"{label} is a run of version {description.get('version')!r:.20}. Upgrade qconvert.")
    return description


def _digest_of(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def mismatch(path: Path, cause: str) -> InputError:
    """Returns the error for a file that keeps another run than the one that is asked for."""
    return InputError(f"--reference {path} was made {cause}. {_MEND}.")
