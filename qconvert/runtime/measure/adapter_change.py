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
from qconvert.runtime.pool import Pool
from qconvert.weights.adapter_terms import Gain, Resize
from qconvert.weights.weight import Weight

TILE_VALUES, MOST_TILES = 1 << 16, 16  # a sample of each weight, whose every value has been compared already
ROOM, SIGMAS = 0.1, 5


def check_updates(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement], exact: Collection[str]
) -> None:
    """The checkpoint's change from the base is projected on that of a merge in the same dtype, and should give 1.

    The weights named in `exact` are known to be that very merge, so they are not read.
    """
    for (weight, merged, *_), result in zip(checks, results, strict=True):
        if not (isinstance(merged, Weight) and merged.update and merged.update.terms):
            continue
        if weight.scheme or not weight.format or result.errors is None or result.findings or weight.name in exact:
            continue

        def measure(backend: Backend, span: tiles.Span, own: Weight = weight, other: Weight = merged) -> Array:
            def rounded(store: Store, view: Weight) -> Array:
                assert own.format
                tile = backend.host.decode(tiles.read_tile(backend.host, store, view, span), own.format, False)
                return numpy_decoding.widen(tile).flatten()

            base = rounded(stores[1], _untrained(other))
            wanted, found = rounded(stores[1], other) - base, rounded(stores[0], own) - base
            pairs = (wanted, wanted), (wanted, found), (found, found)
            return np.array([*(np.einsum("i,i", *pair) for pair in pairs), np.count_nonzero(wanted)], np.float64)

        spans = list(tiles.spans(weight, TILE_VALUES, merged))
        wanted, shared, found, count = sum(pool.map(measure, spans[:: len(spans) // MOST_TILES + 1]), np.zeros(4))
        share = shared / wanted if wanted else 1
        noise = np.sqrt(max(found - share * shared, 0) / wanted / count) if wanted else 0
        if abs(share - 1) > ROOM + SIGMAS * noise:
            problem, effect = (
                f"it holds {share:.0%} of the adapter's change",
                "The model is not the one that was trained",
            )
            result.add(Finding(FindingCode.ADAPTER_DIFFERS, weight.name, problem, effect, "Merge the adapter again"))


def _untrained(weight: Weight) -> Weight:
    """The weight without the terms that training made."""
    assert weight.update
    terms = tuple(term for term in weight.update.terms if isinstance(term, Resize | Gain))
    return weight._replace(update=weight.update._replace(terms=terms))
