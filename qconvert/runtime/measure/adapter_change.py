"""Whether a dense checkpoint holds an adapter's change, which can be smaller than rounding's allowed error."""

from collections.abc import Collection, Sequence

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.plan.verification import Check
from qconvert.runtime import numpy_decoding, tiles
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.passes import map_tiles
from qconvert.runtime.pool import Pool
from qconvert.weights.adapter_terms import Gain, Resize, TransformTerm
from qconvert.weights.weight import Weight

# A sample of each weight is enough, since its every value has been compared already.
TILE_VALUES = 1 << 16
MOST_TILES = 16
# The share of the change that a weight holds may differ from 1 by this much, plus so many standard errors.
SHARE_TOLERANCE = 0.1
STANDARD_ERRORS = 5


def check_updates(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement], exact: Collection[str]
) -> None:
    """Adds a finding to the result of each dense weight that holds too little or too much of its adapter's change.

    The weights named in `exact` are known to be that very merge, so they are not read.
    """
    for check, result in zip(checks, results, strict=True):
        merged = check.reference
        if not (isinstance(merged, Weight) and merged.update and merged.update.terms):
            continue
        weight = check.candidate
        if weight.scheme or not weight.format or result.errors is None or result.findings or weight.name in exact:
            continue
        share, standard_error = _share_of_change(pool, stores, weight, merged)
        if abs(share - 1) > SHARE_TOLERANCE + STANDARD_ERRORS * standard_error:
            finding = Finding(
                FindingCode.ADAPTER_DIFFERS,
                weight.name,
                problem=f"it holds {share:.0%} of the adapter's change",
                effect="The model is not the one that was trained",
                mend="Merge the adapter again",
            )
            result.add(finding)


def _share_of_change(pool: Pool, stores: Sequence[Store], weight: Weight, merged: Weight) -> tuple[float, float]:
    """Projects the weight's change from the base on that of a merge in the same dtype.

    Returns the length of the projection, which should be 1, and its standard error.
    """
    all_spans = list(tiles.spans(weight, TILE_VALUES, merged))
    sampled_spans = all_spans[:: len(all_spans) // MOST_TILES + 1]
    sums = np.zeros(4)
    for _, tile_sums in map_tiles(pool, _change_sums_of_tile, stores, [((weight, merged), sampled_spans)]):
        sums += tile_sums
    expected_squares, products, actual_squares, changed_values = sums
    if not expected_squares:
        return 1, 0
    share = products / expected_squares
    residual = max(actual_squares - share * products, 0)
    return share, np.sqrt(residual / expected_squares / changed_values)


def _change_sums_of_tile(
    backend: Backend, stores: Sequence[Store], weights: tuple[Weight, Weight], span: tiles.Span
) -> Array:
    """Compares a tile's actual change from the base with the expected one.

    Returns the sums of expected², of expected × actual and of actual², and the number of values that should change.
    """
    weight, merged = weights

    def read_rounded(store: Store, view: Weight) -> Array:
        assert weight.format
        tile = backend.host.decode(tiles.read_tile(backend.host, store, view, span), weight.format, compare=False)
        return numpy_decoding.widen(tile).flatten()

    base = read_rounded(stores[1], _untrained(merged))
    expected = read_rounded(stores[1], merged) - base
    actual = read_rounded(stores[0], weight) - base
    sums = [
        np.einsum("i,i", expected, expected),
        np.einsum("i,i", expected, actual),
        np.einsum("i,i", actual, actual),
        np.count_nonzero(expected),
    ]
    return np.array(sums, np.float64)


def _untrained(weight: Weight) -> Weight:
    """Returns the weight without the terms that training made."""
    assert weight.update
    terms = tuple(term for term in weight.update.terms if isinstance(term, Resize | Gain | TransformTerm))
    return weight._replace(update=weight.update._replace(terms=terms))
