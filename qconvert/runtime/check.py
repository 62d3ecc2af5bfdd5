"""Reading stored weights back: scanning them for impossible values, and comparing them with a reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Backend, ErrorSums, QuantizedTile
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.layouts.weight import Weight, weights_in
from qconvert.plan.plan import Check
from qconvert.runtime.digests import Compared, Known, digest
from qconvert.runtime.pool import Pool
from qconvert.runtime.scan import non_finite, scan_companions, scan_dense, scan_scales
from qconvert.runtime.tiles import (
    Item,
    Span,
    byte_spans,
    read_stored,
    read_tile,
    regular,
    spans,
)
from qconvert.storage.store import Store


@dataclass(slots=True)
class Measurement:
    errors: ErrorSums | None = None  # None if nothing was compared by value
    identical: bool | None = None  # None unless both sides are dense tensors of one dtype
    findings: Sequence[Finding] = ()
    shared_scale: float | None = None  # its global or per-tensor scale
    input_scale: float | None = None

    def add(self, *findings: Finding | None) -> None:
        """One finding of a kind is enough for a weight."""
        for new in findings:
            if new and all((held.code, held.severity) != (new.code, new.severity) for held in self.findings):
                self.findings = (*self.findings, new)


Pair = tuple[Check, Measurement]


def work_size(check: Check) -> int:
    """What a check counts for in progress: the bytes of the source, or else its own."""
    weight = check.candidate
    if check.reference is None or isinstance(check.reference, Weight):
        return (check.reference or weight).nbytes
    first = weights_in(check.reference)[0]
    return first.nbytes * weight.parameters // max(first.parameters, 1)


def check_wave(
    pool: Pool, stored: Store, reference: Store | None, checks: Sequence[Check], known: Known
) -> list[Measurement]:
    outcomes = [Measurement() for _ in checks]
    # A new shard may hold pieces of a table whose one scale goes into another, where its own check reads it back.
    shared = {part.tensor.name for c in checks if c.candidate.inherits and (part := c.candidate.overall_scale)}
    if reference and (elsewhere := shared - stored.places.keys()):
        stored = Store({**stored.places, **{name: reference.places[name] for name in elsewhere}})
    as_bytes, as_values = list[Pair](), list[Pair]()
    for check, outcome in zip(checks, outcomes, strict=True):
        if check.candidate.scheme:
            findings, outcome.shared_scale, outcome.input_scale = scan_companions(stored, check.candidate)
            outcome.findings = tuple(findings)
        (as_bytes if _is_copy(check) else as_values).append((check, outcome))
    _by_bytes(pool, stored, reference, as_bytes)
    # Copies that turn out to differ are compared by value too, to say how far off they are.
    as_values += [(check, outcome) for check, outcome in as_bytes if outcome.identical is False]
    _by_values(pool, stored, reference, [pair for pair in as_values if _holds_numbers(pair[0])], known)
    return outcomes


def _is_copy(check: Check) -> bool:
    weight, other = check.candidate, check.reference
    if weight.scheme or other is None:
        return weight.scheme is None
    return isinstance(other, Weight) and not other.scheme and other.data.tensor.dtype == weight.data.tensor.dtype


def _holds_numbers(check: Check) -> bool:
    return all(weight.format for view in check[:2] if view for weight in weights_in(view))


def _by_bytes(pool: Pool, stored: Store, reference: Store | None, pairs: list[Pair]) -> None:
    def run(backend: Backend, item: Item) -> tuple[bool, Finding | None]:
        (check, _), (_, start, stop) = pairs[item[0]], item[1]
        weight, other = check.candidate, check.reference
        own, same = backend.buffer("tile", stop - start), True
        stored.read(weight.data.tensor.name, start, own)
        if reference and isinstance(other, Weight):
            theirs, word = backend.buffer("reference", stop - start), np.uint8 if len(own) % 8 else np.uint64
            reference.read(other.data.tensor.name, start, theirs)
            same = np.array_equal(own.view(word), theirs.view(word))
        pool.advance(stop - start)
        return same, scan_dense(backend, weight, own, start)

    items = []
    for number, (check, outcome) in enumerate(pairs):
        outcome.identical = True if check.reference else None
        items += [(number, span) for span in byte_spans(check.candidate.nbytes, pool.tile_values // 2)]
    for (number, _), (same, finding) in zip(items, pool.map(run, items), strict=True):
        outcome = pairs[number][1]
        outcome.identical = outcome.identical and same
        outcome.add(finding)


def _by_values(pool: Pool, stored: Store, reference: Store | None, pairs: list[Pair], known: Known) -> None:
    def run(backend: Backend, item: Item) -> tuple[ErrorSums | None, list[Finding | None]]:
        (check, outcome), span = pairs[item[0]], item[1]
        result = _check_tile(backend, stored, reference, check, span, known.get((check.candidate.name, span)))
        if outcome.identical is None:  # or else it was counted as bytes
            (batch, rows, _), size = check.candidate.geometry, work_size(check)
            before, after = (size * (span.matrix * rows + row) // (batch * rows) for row in span[1:])
            pool.advance(after - before)
        return result

    items = []
    for number, (check, outcome) in enumerate(pairs):
        outcome.errors = ErrorSums() if check.reference else None
        tiles = spans(check.candidate, pool.tile_values, check.reference, check.block_rows)
        items += [(number, span) for span in tiles]
    for (number, _), (errors, findings) in zip(items, pool.map(run, items), strict=True):
        outcome = pairs[number][1]
        outcome.errors = outcome.errors and errors and outcome.errors + errors
        outcome.add(*findings)


def _check_tile(
    backend: Backend, stored: Store, reference: Store | None, check: Check, span: Span, known: Compared | None
) -> tuple[ErrorSums | None, list[Finding | None]]:
    weight, view = check.candidate, check.reference
    try:
        raw = read_stored(backend, stored, weight, span, "tile")
        tile = regular(stored, weight, raw)
    except BrokenCheckpointError as error:
        return None, [error.finding]
    found = [scan_scales(weight, raw)] if isinstance(raw, QuantizedTile) else []
    if reference is None or view is None:
        return None, found if math.isfinite(backend.amax(tile)) else [*found, non_finite(weight, span, tile, "")]
    if known and math.isfinite(known.errors.ee) and known.digest == digest(tile):
        return known.errors, found
    other = read_tile(backend, reference, view, span, "reference")
    errors = _turned_round(backend.compare(tile, other)) if check.reversed else backend.compare(other, tile)
    if not math.isfinite(errors.ee):
        found.append(non_finite(weight, span, tile, "") or non_finite(view, span, other, "the source's "))
    return errors, found


def _turned_round(e: ErrorSums) -> ErrorSums:
    """The same sums, with reference and candidate exchanged. The steps stay those of the quantized side's grid."""
    return ErrorSums(e.count, max(e.xx + 2 * e.xe + e.ee, 0.0), -(e.xe + e.ee), e.ee, e.largest, e.steps)
