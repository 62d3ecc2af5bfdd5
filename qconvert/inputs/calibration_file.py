"""The calibration file: what each linear layer saw at its input.

A safetensors file with two FP32 vectors a module: the mean square of each input column, and a history of maxima.
An attention module has the histories of its keys' maxima and its values'. Its metadata has a sample of the weights
that were measured.
"""

import base64
import hashlib
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.checkpoint.opening import open_file
from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json, parse_object
from qconvert.io.origin import Folder
from qconvert.io.system import write_atomically

KEY = "qconvert_calibration"  # in the file's metadata
VERSION = 1
# A tensor's name is its module's, and one of these.
SQUARES = ".input_mean_square"
MAXIMA = ".input_amax_history"
KEY_MAXIMA = ".key_amax_history"
VALUE_MAXIMA = ".value_amax_history"


class WeightSample(NamedTuple):
    """A few values of one weight."""

    shape: tuple[int, ...]
    roundings: frozenset[str]  # the names of its dtype and of the schemes that it has been through
    values: bytes  # as little-endian FP32


@dataclass(frozen=True)
class Calibration:
    """The content of a calibration file."""

    label: str
    digest: str  # the SHA-256 of its tensors
    squares: Mapping[str, bytes]  # by module, as FP32
    amax: Mapping[str, float]  # the largest magnitude at each module's input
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
    """Writes a calibration file, which appears whole or not at all.

    `vectors` has each linear module's mean squares and maxima, and `cache` each attention module's maxima of keys and
    of values, all as NumPy arrays. `details` and `weights` go in the metadata.
    """
    import numpy as np
    from safetensors.numpy import save

    tensors = {}
    for module, (mean_squares, maxima) in vectors.items():
        tensors[module + SQUARES] = np.ascontiguousarray(mean_squares, np.float32)
        tensors[module + MAXIMA] = np.ascontiguousarray(maxima, np.float32)
    if cache:
        for module, (key_maxima, value_maxima) in cache.items():
            tensors[module + KEY_MAXIMA] = np.ascontiguousarray(key_maxima, np.float32)
            tensors[module + VALUE_MAXIMA] = np.ascontiguousarray(value_maxima, np.float32)
    description = {"version": VERSION, **details}
    if weights:
        description["weights"] = {name: _sample_as_json(weights[name]) for name in sorted(weights)}
    # One key, since the library writes several in any order, and the same run should give the same bytes.
    write_atomically(path, save(tensors, metadata={KEY: json.dumps(description)}))


def _sample_as_json(sample: WeightSample) -> Json:
    values = base64.b64encode(sample.values).decode()
    return {"shape": list(sample.shape), "roundings": sorted(sample.roundings), "values": values}


def _read_samples(details: Json, path: Path) -> dict[str, WeightSample]:
    """Returns the samples of weights in a file's metadata, by the name of each weight."""
    samples = {}
    try:
        for name, entry in details.get("weights", {}).items():
            values = base64.b64decode(entry["values"], validate=True)
            if not math.isfinite(sum(array("f", values))):
                raise ValueError(name)
            roundings = frozenset(map(str, entry["roundings"]))
            samples[name] = WeightSample(tuple(entry["shape"]), roundings, values)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: its record of the weights that it measured is malformed. Calibrate again.") from None
    return samples


def is_calibration(path: Path) -> bool:
    """Returns whether a file is a calibration file, of any version."""
    try:
        file = open_file(Folder(path.parent), path.name)
    except InputError:
        return False
    return KEY in file.shards[0].metadata


def read_calibration(path: Path) -> Calibration:
    """Reads and checks the file of --calibration."""
    if not path.is_file():
        raise InputError(f"--calibration {path} is not a file. Make one with `qconvert calibrate`.")
    file = open_file(Folder(path.parent), path.name)
    text = file.shards[0].metadata.get(KEY)
    if text is None:
        raise InputError(f"{path} is not a calibration file. Make one with `qconvert calibrate`.")
    details = parse_object(text, str(path))
    version = details.get("version")
    if version != VERSION:
        raise InputError(f"{path} is a calibration file of version {version!r}. Upgrade qconvert.")

    digest = hashlib.sha256()
    squares = {}
    input_maxima = {}
    cache_maxima = {}
    for name, tensor in sorted(file.tensors.items()):
        data = file.read(name)
        digest.update(name.encode() + data)
        values = _checked_vector(tensor, data, path)
        if name.endswith(SQUARES):
            squares[name.removesuffix(SQUARES)] = data
        elif name.endswith(MAXIMA):
            input_maxima[name.removesuffix(MAXIMA)] = max(values)
        elif name.endswith((KEY_MAXIMA, VALUE_MAXIMA)):
            cache_maxima[name] = max(values)
    return Calibration(
        label=str(path),
        digest=digest.hexdigest(),
        squares=squares,
        amax=input_maxima,
        cache=_pair_keys_with_values(cache_maxima, path),
        weights=_read_samples(details, path),
        source=details.get("source"),
    )


def _checked_vector(tensor: Tensor, data: bytes, path: Path) -> Sequence[float]:
    """Returns the numbers in one of the file's tensors, and raises unless they could be mean squares or maxima."""
    if tensor.dtype == "F32" and len(tensor.shape) == 1:
        values = array("f", data)
        if values and math.isfinite(sum(values)) and min(values) >= 0:
            return values
    raise InputError(f"{path}: {tensor.name} must be an F32 vector of finite numbers, none negative. Calibrate again.")


def _pair_keys_with_values(maxima: Mapping[str, float], path: Path) -> dict[str, tuple[float, float]]:
    """Returns the largest key and value of each attention module, given the maximum of each history by its name."""
    modules = sorted({name.rpartition(".")[0] for name in maxima})
    expected = {module + KEY_MAXIMA for module in modules} | {module + VALUE_MAXIMA for module in modules}
    absent = expected - maxima.keys()
    if absent:
        raise InputError(f"{path} lacks {min(absent)}. Calibrate again.")
    return {module: (maxima[module + KEY_MAXIMA], maxima[module + VALUE_MAXIMA]) for module in modules}
