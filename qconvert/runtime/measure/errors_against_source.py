"""Reading stored weights: scanning them for impossible values, and comparing them with a reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qconvert.backends.base import Backend, ErrorSums, FloatTile, carrier
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.io.store import Store
from qconvert.plan.verification import Check
from qconvert.runtime import tiles
from qconvert.runtime.measure import impossible_values
from qconvert.runtime.passes import Work, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span
from qconvert.weights.weight import Weight, weights_in


@dataclass(slots=True)
class Measurement:
    errors: ErrorSums | None = None  # None if nothing was compared by value
    identical: bool | None = None  # None unless both sides are unquantized tensors of one dtype
    findings: Sequence[Finding] = ()
    shared_scale: float | None = None  # its global or per-tensor scale
    input_scale: float | None = None
    rounding: str = ""  # `compensation` or `tuning`, if its values were moved on purpose
    is_doubtful: bool = False  # so little that damage to one weight could look the same
    is_rescaled: bool = False  # `errors` are what remains once that is allowed for
    explains: Sequence[str] = ()  # the norms and biases that were changed to make up for it
    signs: str = ""  # of its source's first values, for a few weights: see `source_signs.py`

    def add(self, *findings: Finding | None) -> None:
        """One finding of a kind is enough for a weight."""
        for new in findings:
            if new and all((held.code, held.severity) != (new.code, new.severity) for held in self.findings):
                self.findings = (*self.findings, new)


def check_batch(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], known: Mapping[str, Measurement] | None = None
) -> list[Measurement]:
    """`stores` hold the candidates, and any references. A conversion, which counts progress, gives what it knows."""
    # A new shard may hold pieces of a table whose one scale goes into another, where its own check reads it back.
    shared = {part.tensor.name for c in checks if c.candidate.inherits and (part := c.candidate.overall_scale)}
    if len(stores) > 1 and (elsewhere := shared - stores[0].places.keys()):
        stores = Store({**stores[0].places, **{name: stores[1].places[name] for name in elsewhere}}), stores[1]
    results, as_bytes, as_values = [], list[tuple[Work[Check], Measurement]](), list[tuple[Work[Check], Measurement]]()
    for check in checks:
        weight, result = check.candidate, (known and known.get(check.candidate.name)) or Measurement()
        results.append(result)
        if weight.scheme and (weight.extras or weight.global_scale or weight.scheme.shares_scale):
            result.findings, result.shared_scale, result.input_scale = impossible_values.scan_companions(
                stores[0], weight
            )
        if result.errors is None and not result.identical:
            size = check.size if known is None else 0
            if _is_copy(check):
                views = tuple(tiles.as_bytes(side.data.tensor) for side in check[:2] if isinstance(side, Weight))
                as_bytes.append((Work(check, views, (weight.format,), 8, size=size), result))
            elif _holds_numbers(check):
                as_values.append((_values_work(check, size), result))
    tallies = run_pass(pool, _compare_bytes, stores, [work for work, _ in as_bytes], on_host=True)
    for ((check, *_), result), tally in zip(as_bytes, tallies, strict=True):
        result.identical = not tally.flagged if check.reference else None
        if tally.peak == math.inf:
            result.add(*impossible_values.scan_floats(pool.backend.host, stores[0], check.candidate))
        elif not tally.peak and check.candidate.format and check.candidate.parameters:
            result.add(impossible_values.all_zero(check.candidate))
        if tally.flagged and _holds_numbers(check):  # to say how far off it is
            as_values.append((_values_work(check, 0), result))
    tallies = run_pass(pool, _compare_values, stores, [work for work, _ in as_values])
    for ((check, *_), result), tally in zip(as_values, tallies, strict=True):
        result.errors = tally.errors if check.reference else None
        if tally.flagged or tally.peak == math.inf or not tally.errors.is_reliable:
            _examine(pool, stores, check, result)
        if result.errors and check.reversed:
            result.errors = _turned_round(result.errors)
    for check, result in zip(checks, results, strict=True):
        if check.reference is None and check.candidate.scheme:
            result.add(impossible_values.scan_codes(pool.backend.host, stores[0], check.candidate))
    return results


def _is_copy(check: Check) -> bool:
    weight, other = check.candidate, check.reference
    if weight.scheme or other is None:
        return weight.scheme is None
    is_stored = isinstance(other, Weight) and not other.scheme and not (other.update and other.update.terms)
    return is_stored and isinstance(other, Weight) and other.data.tensor.dtype == weight.data.tensor.dtype


def _holds_numbers(check: Check) -> bool:
    return all(weight.format for view in (check.candidate, check.reference) if view for weight in weights_in(view))


def _values_work(check: Check, size: int) -> Work[Check]:
    views = (check.candidate, check.reference) if check.reference else (check.candidate,)
    return Work(check, views, (check.reversed,), size=size)


def _compare_bytes(backend: Backend, stores: Sequence[Store], check: Check, span: Span) -> None:
    weight, own = check.candidate, backend.buffer("tile", span.stop - span.start)
    stores[0].read(weight.data.tensor.name, span.start, own)
    if weight.format:
        backend.measure(FloatTile(own.view(carrier(weight.format))[None], weight.format))
    if isinstance(check.reference, Weight):
        stores[1].read(check.reference.data.tensor.name, span.start, theirs := backend.buffer("reference", len(own)))
        backend.host.compare_bytes(own, theirs)


def _compare_values(backend: Backend, stores: Sequence[Store], check: Check, span: Span) -> None:
    try:
        raw = tiles.read_stored(backend, stores[0], check.candidate, span, "tile")
        tile = backend.upload(tiles.regular(stores[0], check.candidate, raw))
    except BrokenCheckpointError:
        return backend.host.flag()
    if not isinstance(raw, FloatTile):
        backend.host.scan_scales(raw.scales)
    if check.reference is None:
        return backend.measure(tile)
    other = backend.upload(tiles.read_tile(backend, stores[1], check.reference, span, "reference"))
    return backend.compare(*((tile, other) if check.reversed else (other, tile)))


def _examine(pool: Pool, stores: Sequence[Store], check: Check, result: Measurement) -> None:
    """The slow way, for a weight in which something is amiss: it names the place, and holds at any magnitude."""
    weight, view = check.candidate, check.reference

    def examine(backend: Backend, span: Span) -> tuple[ErrorSums | None, list[Finding | None]]:
        host = backend.host
        host.collect()
        try:
            raw = tiles.read_stored(host, stores[0], weight, span, "tile")
            tile = tiles.regular(stores[0], weight, raw)
        except BrokenCheckpointError as error:
            return None, [error.finding]
        found = [None if isinstance(raw, FloatTile) else impossible_values.scan_scales(weight, raw)]
        if view is None:
            return None, [*found, impossible_values.non_finite(weight, span, tile, "")]
        other = tiles.read_tile(host, stores[1], view, span, "reference")
        errors = host.errors(*((tile, other) if check.reversed else (other, tile)))
        if not math.isfinite(errors.ee):
            found.append(
                impossible_values.non_finite(weight, span, tile, "")
                or impossible_values.non_finite(view, span, other, "the source's ")
            )
        return errors, found

    result.errors = ErrorSums() if view else None
    for errors, findings in pool.map(examine, list(tiles.spans(weight, Backend.tile_values, view))):
        result.errors = result.errors and errors and result.errors + errors
        result.add(*findings)


def _turned_round(e: ErrorSums) -> ErrorSums:
    """The same sums, with reference and candidate exchanged. The steps stay those of the quantized side's grid."""
    return ErrorSums(e.count, max(e.xx + 2 * e.xe + e.ee, 0.0), -(e.xe + e.ee), e.ee, e.largest, e.steps)
