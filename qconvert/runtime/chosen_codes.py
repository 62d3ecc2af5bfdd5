"""Codes and scales that a method chose before the jobs ran. They wait in the stage, in one file for each layer."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, FloatTile, QuantizedTile, Scales
from qconvert.io.system import sync
from qconvert.plan.operations import Quantize
from qconvert.runtime.tiles.cutting import Span

METADATA_KEY = "qconvert_chosen"


class OutputError(NamedTuple):
    """Sums of squares of one linear layer's outputs, over held-out tokens."""

    outputs: float  # of the source's outputs
    ours: float  # of their error with the chosen codes
    nearest: float  # of their error with rounding to nearest


@dataclass
class Chosen:
    """What a method chose and measured for the weights of one layer."""

    tiles: dict[tuple[str, int], QuantizedTile] = field(default_factory=dict)  # by target, and matrix within it
    errors: dict[str, OutputError] = field(default_factory=dict)  # by target
    # The largest magnitude that each fixed scale is to hold: of a module's inputs, and of its keys and its values.
    input_amax: dict[str, float] = field(default_factory=dict)
    cache_amax: dict[str, tuple[float, float]] = field(default_factory=dict)


def layer_path(folder: Path, number: int) -> Path:
    """Returns the path of the file for the layer with this number."""
    return folder / f"layer-{number}.chosen"


def save_layer(path: Path, chosen: Chosen) -> None:
    """Writes a layer's file, in the safetensors format, and syncs it to the disk."""
    from safetensors.numpy import save_file

    arrays: dict[str, Array] = {}
    for (name, matrix), tile in chosen.tiles.items():
        prefix = f"{name}/{matrix}"
        arrays[f"{prefix}/codes"] = np.ascontiguousarray(tile.codes)
        arrays[f"{prefix}/scales"] = np.ascontiguousarray(tile.scales.values.bits)
        offsets = tile.scales.biases.bits if tile.scales.biases else tile.scales.zeros  # no scheme has both
        if offsets is not None:
            arrays[f"{prefix}/zeros"] = np.ascontiguousarray(offsets)
    names = list(dict.fromkeys(name for name, _ in chosen.tiles))
    facts = {"names": names, "errors": chosen.errors, "input_amax": chosen.input_amax, "cache_amax": chosen.cache_amax}
    save_file(arrays, path, {METADATA_KEY: json.dumps(facts)})
    sync(path)


def read_facts(path: Path) -> tuple[list[str], Chosen]:
    """Returns the names of the targets that have codes in a layer's file, and all that it holds but the tiles."""
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        facts = json.loads(file.metadata()[METADATA_KEY])
    errors = {name: OutputError(*sums) for name, sums in facts["errors"].items()}
    cache_amax = {module: (keys, values) for module, (keys, values) in facts.get("cache_amax", {}).items()}
    return facts["names"], Chosen(errors=errors, input_amax=facts["input_amax"], cache_amax=cache_amax)


def read_chosen(operation: Quantize, span: Span, shared: Array | None) -> QuantizedTile | None:
    """Returns the chosen codes and scales of a span. None means that none were, as for an expert with no tokens."""
    if operation.chosen is None:
        return None
    from safetensors import safe_open

    scheme = operation.scheme
    columns = operation.target.geometry[2]
    block = scheme.block_shape(span.stop - span.start, columns)
    grid_rows = slice(0, 1)
    if scheme.block[0]:
        grid_rows = slice(span.start // block[0], -(-span.stop // block[0]))
    prefix = f"{operation.target.name}/{span.matrix}"
    with safe_open(operation.chosen, "numpy") as file:
        stored_names = file.keys()
        if f"{prefix}/codes" not in stored_names:
            return None
        codes = file.get_slice(f"{prefix}/codes")[span.start : span.stop]
        scale_bits = file.get_slice(f"{prefix}/scales")[grid_rows]
        offsets = file.get_slice(f"{prefix}/zeros")[grid_rows] if scheme.is_asymmetric else None
    scaling = operation.rounder.scaling
    scales = Scales(block, FloatTile(scale_bits, scaling.scale_format), global_divides=scaling.global_divides)
    if scheme.global_scale:
        scales.global_scale = shared
    if scheme.zero_point:
        scales.zeros = offsets
    if scheme.affine and offsets is not None:
        scales.biases = FloatTile(offsets, scaling.scale_format)
    return QuantizedTile(scheme.element, columns, codes, scales)
