"""Ranges, zeros and non-finite counts of stored weights."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Backend
from qconvert.backends.select import Device
from qconvert.io.store import Store
from qconvert.plan.source import StoredModel
from qconvert.plan.verification import plan_verify
from qconvert.runtime import numpy_decoding
from qconvert.runtime.passes import map_tiles
from qconvert.runtime.pool import Advance, Pool
from qconvert.runtime.tiles.cutting import Span, spans
from qconvert.runtime.tiles.read_tiles import read_tile
from qconvert.weights.weight import Weight


@dataclass(frozen=True)
class Stats:
    """The range of some values, and how many are zero or not finite. Those of a weight's tiles add up."""

    min: float = np.inf  # of the finite values
    max: float = -np.inf
    zeros: int = 0
    non_finite: int = 0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            min(self.min, other.min),
            max(self.max, other.max),
            self.zeros + other.zeros,
            self.non_finite + other.non_finite,
        )


def measure_stats(model: StoredModel, device: Device, advance: Advance | None) -> dict[str, Stats]:
    """Returns the statistics of each weight that holds floats, dense or quantized, by name."""
    batches, _ = plan_verify(model, None)
    stats: dict[str, Stats] = {}
    stores = model.checkpoint.origin.stream([batch.candidate_extents for batch in batches], None)
    with Pool(device, advance) as pool, closing(stores):
        for batch, store in zip(batches, stores, strict=False):
            weights = [check.candidate for check in batch.checks if check.candidate.format]
            tilings = ((weight, spans(weight, Backend.tile_values)) for weight in weights)
            for weight, tile_stats in map_tiles(pool, _stats_of_tile, (store,), tilings):
                stats[weight.name] = stats.get(weight.name, Stats()) + tile_stats
            pool.advance(sum(extent.size for extent in batch.candidate_extents))
    return stats


def _stats_of_tile(backend: Backend, stores: Sequence[Store], weight: Weight, span: Span) -> Stats:
    values = numpy_decoding.to_float32(backend.host, read_tile(backend.host, stores[0], weight, span))
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    return Stats(
        min=float(finite.min(initial=np.inf)),
        max=float(finite.max(initial=-np.inf)),
        zeros=int(np.count_nonzero(values == 0)),
        non_finite=values.size - finite.size,
    )
