"""The signs of a few values in a model's first layer. A fine-tune keeps nearly all of them, and another model half."""

from collections.abc import Sequence

import numpy as np

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.io.store import Store
from qconvert.models.names import NUMBER
from qconvert.plan.verification import Check
from qconvert.runtime import numpy_decoding, tiles
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Weight

SIGNS = 128  # of each matrix


def note_signs(stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement]) -> None:
    """`stores` hold the candidates, and any references. The signs are a reference's wherever there is one."""
    for check, result in zip(checks, results, strict=True):
        name = check.candidate.name
        if ".0." not in name or NUMBER.findall(name) != ["0"] or result.findings:
            continue
        weight = check.reference or check.candidate
        if isinstance(weight, Weight) and _is_plain_matrix(weight):
            result.signs = _signs(stores[-1] if check.reference else stores[0], oriented(weight, False))


def _is_plain_matrix(weight: Weight) -> bool:
    if len(weight.shape) != 2 or not (weight.parameters and weight.format):
        return False
    return not weight.scheme or (weight.is_regular and not weight.transposed and not weight.inherits)


def _signs(store: Store, weight: Weight) -> str:
    """One bit for each of its first values, in hexadecimal."""
    _, rows, columns = weight.geometry
    tile = tiles.read_tile(CpuBackend(), store, weight, tiles.Span(0, 0, min(-(-SIGNS // columns), rows)))
    return np.packbits(numpy_decoding.decode(tile).ravel()[:SIGNS] > 0).tobytes().hex()
