"""Codes and scales that were chosen before the jobs ran. They wait in the stage, in one file for each layer."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, FloatTile, QuantizedTile, Scales
from qconvert.io.system import sync
from qconvert.plan.operations import Quantize
from qconvert.runtime.tiles import Span

KEY = "qconvert_chosen"


class OutputError(NamedTuple):
    """Sums of squares over held-out tokens."""

    outputs: float
    ours: float
    nearest: float


@dataclass
class Chosen:
    """One layer's."""

    tiles: dict[tuple[str, int], QuantizedTile] = field(default_factory=dict)  # by target, and matrix within it
    errors: dict[str, OutputError] = field(default_factory=dict)  # by target
    input_amax: dict[str, float] = field(default_factory=dict)  # by module


def layer_path(folder: Path, number: int) -> Path:
    return folder / f"layer-{number}.chosen"


def save_layer(path: Path, chosen: Chosen) -> None:
    from safetensors.numpy import save_file

    arrays = {
        f"{name}/{matrix}/{part}": np.ascontiguousarray(array)
        for (name, matrix), tile in chosen.tiles.items()
        for zeros in (tile.scales.biases.bits if tile.scales.biases else tile.scales.zeros,)
        for part, array in (("codes", tile.codes), ("scales", tile.scales.values.bits), ("zeros", zeros))
        if array is not None
    }
    facts = {
        "names": [*{name: None for name, _ in chosen.tiles}],
        "errors": chosen.errors,
        "input_amax": chosen.input_amax,
    }
    save_file(arrays, path, {KEY: json.dumps(facts)})
    sync(path)


def read_facts(path: Path) -> tuple[list[str], Chosen]:
    """The targets that have codes there, and all but the codes."""
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        facts = json.loads(file.metadata()[KEY])
    return facts["names"], Chosen(
        {}, {name: OutputError(*sums) for name, sums in facts["errors"].items()}, facts["input_amax"]
    )


def read_chosen(op: Quantize, span: Span, shared: Array | None) -> QuantizedTile | None:
    """None if nothing was chosen, as for an expert that no token reached."""
    if op.chosen is None:
        return None
    from safetensors import safe_open

    scheme, scaling, key = op.scheme, op.rounder.scaling, f"{op.target.name}/{span.matrix}"
    block = scheme.block_shape(span.stop - span.start, op.target.geometry[2])
    bands = slice(span.start // block[0], -(-span.stop // block[0])) if scheme.block[0] else slice(0, 1)
    with safe_open(op.chosen, "numpy") as file:
        if f"{key}/codes" not in file.keys():  # noqa: SIM118
            return None
        codes, scales = file.get_slice(f"{key}/codes")[span.start : span.stop], file.get_slice(f"{key}/scales")[bands]
        zeros = file.get_slice(f"{key}/zeros")[bands] if scheme.is_asymmetric else None
    held = Scales(
        block,
        FloatTile(scales, scaling.scale_format),
        zeros if scheme.zero_point else None,
        shared if scheme.global_scale else None,
        scaling.global_divides,
        FloatTile(zeros, scaling.scale_format) if scheme.affine and zeros is not None else None,
    )
    return QuantizedTile(scheme.element, op.target.geometry[2], codes, held)
