"""The calibration file: what each linear layer saw at its input.

A safetensors file with two FP32 vectors a module: the mean square of each input column, and a history of maxima.
An attention module has the histories of its keys' maxima and its values'. Its metadata has a sample of the weights
that were measured.
"""

import base64
import hashlib
import json
import math
import uuid
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.checkpoint.opening import open_file
from qconvert.errors import InputError
from qconvert.io.json_documents import Json, parse_object
from qconvert.io.origin import Folder
from qconvert.io.system import sync

KEY = "qconvert_calibration"
VERSION = 1
SQUARES, MAXIMA = ".input_mean_square", ".input_amax_history"
CACHE = ".key_amax_history", ".value_amax_history"


class WeightSample(NamedTuple):
    """A few values of one weight."""

    shape: tuple[int, ...]
    roundings: frozenset[str]  # the names of its dtype and of the schemes that it has been through
    values: bytes  # as little-endian FP32


@dataclass(frozen=True)
class Calibration:
    label: str
    digest: str
    squares: Mapping[str, bytes]  # by module, as FP32
    amax: Mapping[str, float]
    cache: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # the largest key and value
    weights: Mapping[str, WeightSample] = field(default_factory=dict)  # of the model; the first release wrote none
    source: object = None  # that model's `identity`


def write_calibration(
    path: Path,
    vectors: Mapping[str, tuple[Any, Any]],
    details: Json,
    cache: Mapping[str, tuple[Any, Any]] | None = None,
    weights: Mapping[str, WeightSample] | None = None,
) -> None:
    """`vectors` has each module's mean squares and maxima, as NumPy arrays. The file appears whole or not at all."""
    import numpy as np
    from safetensors.numpy import save

    tensors = {
        module + suffix: np.ascontiguousarray(vector, np.float32)
        for suffixes, table in (((SQUARES, MAXIMA), vectors), (CACHE, cache or {}))
        for module, pair in table.items()
        for suffix, vector in zip(suffixes, pair, strict=True)
    }
    if weights:
        details = details | {"weights": {name: _sample_as_json(weights[name]) for name in sorted(weights)}}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.qconvert-partial")
    try:
        # One key, since the library writes several in any order, and the same run should give the same bytes.
        partial.write_bytes(save(tensors, {KEY: json.dumps({"version": VERSION, **details})}))
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _sample_as_json(sample: WeightSample) -> Json:
    values = base64.b64encode(sample.values).decode()
    return {"shape": list(sample.shape), "roundings": sorted(sample.roundings), "values": values}


def _read_samples(details: Json, path: Path) -> dict[str, WeightSample]:
    samples = {}
    try:
        for name, entry in details.get("weights", {}).items():
            values = base64.b64decode(entry["values"], validate=True)
            if not math.isfinite(sum(array("f", values))):
                raise ValueError(name)
            samples[name] = WeightSample(tuple(entry["shape"]), frozenset(map(str, entry["roundings"])), values)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: its record of the weights that it measured is malformed. Calibrate again.") from None
    return samples


def is_calibration(path: Path) -> bool:
    try:
        return KEY in open_file(Folder(path.parent), path.name).shards[0].metadata
    except InputError:
        return False


def read_calibration(path: Path) -> Calibration:
    if not path.is_file():
        raise InputError(f"--calibration {path} is not a file. Make one with `qconvert calibrate`.")
    file = open_file(Folder(path.parent), path.name)
    text = file.shards[0].metadata.get(KEY)
    if text is None:
        raise InputError(f"{path} is not a calibration file. Make one with `qconvert calibrate`.")
    details = parse_object(text, str(path))
    if (version := details.get("version")) != VERSION:
        raise InputError(f"{path} is a calibration file of version {version!r}. Upgrade qconvert.")
    digest, squares, amax, cached = hashlib.sha256(), {}, {}, {}
    for name, tensor in sorted(file.tensors.items()):
        data = file.read(name)
        digest.update(name.encode() + data)
        values = array("f", data) if tensor.dtype == "F32" and len(tensor.shape) == 1 else array("f")
        if not values or not math.isfinite(sum(values)) or min(values) < 0:
            raise InputError(f"{path}: {name} must be an F32 vector of finite numbers, none negative. Calibrate again.")
        if name.endswith(SQUARES):
            squares[name.removesuffix(SQUARES)] = data
        elif name.endswith(MAXIMA):
            amax[name.removesuffix(MAXIMA)] = max(values)
        elif name.endswith(CACHE):
            cached[name] = max(values)
    modules = {name.rpartition(".")[0] for name in cached}
    if absent := {module + suffix for module in modules for suffix in CACHE} - cached.keys():
        raise InputError(f"{path} lacks {min(absent)}. Calibrate again.")
    cache = {module: (cached[module + CACHE[0]], cached[module + CACHE[1]]) for module in sorted(modules)}
    samples = _read_samples(details, path)
    return Calibration(str(path), digest.hexdigest(), squares, amax, cache, samples, details.get("source"))
