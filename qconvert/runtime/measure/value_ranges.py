"""Ranges, zeros and non-finite counts of stored weights."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Backend
from qconvert.backends.select import Device
from qconvert.plan.source import StoredModel
from qconvert.plan.verification import plan_verify
from qconvert.runtime import numpy_decoding
from qconvert.runtime.local_jobs import Advance
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span, read_tile, spans


@dataclass(frozen=True)
class Stats:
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


def measure_stats(opened: StoredModel, device: Device, advance: Advance | None) -> dict[str, Stats]:
    """For each weight that holds floats, dense or quantized."""
    batches, found = plan_verify(opened, None)[0], dict[str, Stats]()
    stores = opened.checkpoint.origin.stream([each.candidate_extents for each in batches], None)
    with Pool(device, advance) as pool, closing(stores):
        for each, store in zip(batches, stores, strict=False):
            weights = [check.candidate for check in each.checks if check.candidate.format]

            def measure(backend: Backend, item: tuple[int, Span]) -> Stats:
                x = numpy_decoding.to_float32(backend.host, read_tile(backend.host, store, weights[item[0]], item[1]))  # noqa: B023
                finite = np.isfinite(x)
                kept = x if finite.all() else x[finite]
                return Stats(
                    float(kept.min(initial=np.inf)),
                    float(kept.max(initial=-np.inf)),
                    int(np.count_nonzero(x == 0)),
                    x.size - kept.size,
                )

            items = [
                (number, span) for number, weight in enumerate(weights) for span in spans(weight, Backend.tile_values)
            ]
            for (number, _), stats in zip(items, pool.map(measure, items), strict=True):
                found[weights[number].name] = found.get(weights[number].name, Stats()) + stats
            pool.advance(sum(extent.size for extent in each.candidate_extents))
    return found
