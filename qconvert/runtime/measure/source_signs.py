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

SIGNS_PER_MATRIX = 128


def note_signs(stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement]) -> None:
    """Sets `signs` in the result of each sound matrix of the first layer. They are its reference's, if it has one.

    `stores` hold the candidate, and then any reference.
    """
    for check, result in zip(checks, results, strict=True):
        name = check.candidate.name
        is_in_first_layer = ".0." in name and NUMBER.findall(name) == ["0"]
        if not is_in_first_layer or result.findings:
            continue
        weight = check.reference or check.candidate
        store = stores[-1] if check.reference else stores[0]
        if isinstance(weight, Weight) and _is_plain_matrix(weight):
            result.signs = _signs(store, oriented(weight, transposed=False))


def _is_plain_matrix(weight: Weight) -> bool:
    """Whether it is one matrix of numbers whose first rows can be decoded by themselves."""
    if len(weight.shape) != 2 or not (weight.parameters and weight.format):
        return False
    return not weight.scheme or (weight.is_regular and not weight.transposed and not weight.inherits)


def _signs(store: Store, weight: Weight) -> str:
    """Returns, in hexadecimal, one bit for each of the weight's first values, which is set if that is positive."""
    _, rows, columns = weight.geometry
    rows_needed = min(-(-SIGNS_PER_MATRIX // columns), rows)
    tile = tiles.read_tile(CpuBackend(), store, weight, tiles.Span(0, 0, rows_needed))
    first_values = numpy_decoding.decode(tile).ravel()[:SIGNS_PER_MATRIX]
    return np.packbits(first_values > 0).tobytes().hex()
