"""Reading stored weights: scanning them for impossible values, and comparing them with a reference.

Throughout, `stores` hold the candidate, and then any reference.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qconvert.backends.base import Backend, ErrorSums, FloatTile, Tile, carrier
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.io.store import Store
from qconvert.plan.verification import Check
from qconvert.runtime.measure import impossible_values
from qconvert.runtime.passes import Work, map_tiles, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles.cutting import BYTE_ALIGNMENT, Span, as_bytes, spans
from qconvert.runtime.tiles.read_tiles import make_regular, read_stored, read_tile
from qconvert.weights.weight import Weight, weights_in


@dataclass(slots=True)
class Measurement:
    """What reading one weight has shown."""

    errors: ErrorSums | None = None  # None if nothing was compared by value
    identical: bool | None = None  # None unless both sides are unquantized tensors of one dtype
    findings: Sequence[Finding] = ()
    shared_scale: float | None = None  # its global or per-tensor scale
    input_scale: float | None = None
    rounding: str = ""  # `compensation` or `tuning`, if its values were moved on purpose
    is_doubtful: bool = False  # they were moved so little that damage to one weight could look the same
    is_rescaled: bool = False  # its channels were rescaled, and `errors` are what remains once that is allowed for
    explains: Sequence[str] = ()  # the norms and biases that were changed to make up for the rescaling
    signs: str = ""  # of its source's first values, for a few weights: see `source_signs.py`

    def add(self, *findings: Finding | None) -> None:
        """Adds each finding whose code and severity are new, since one of a kind is enough for a weight."""
        for new in findings:
            if new and all((old.code, old.severity) != (new.code, new.severity) for old in self.findings):
                self.findings = (*self.findings, new)


_Pending = list[tuple[Work[Check], Measurement]]  # work for a pass, each with the measurement that it will fill in


def check_batch(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], known: Mapping[str, Measurement] | None = None
) -> list[Measurement]:
    """Returns a measurement for each check.

    A conversion gives the measurements that it has taken already, as `known`. It also counts its own progress.
    """
    stores = _with_shared_scales(stores, checks)
    results = []
    by_bytes: _Pending = []
    by_values: _Pending = []
    for check in checks:
        weight = check.candidate
        result = known[weight.name] if known and weight.name in known else Measurement()
        results.append(result)
        if weight.scheme and (weight.extras or weight.global_scale or weight.scheme.shares_scale):
            _scan_companions(stores[0], weight, result)
        if result.errors is not None or result.identical:
            continue
        size = check.size if known is None else 0
        if _is_copy(check):
            by_bytes.append((_bytes_work(check, size), result))
        elif _holds_numbers(check):
            by_values.append((_values_work(check, size), result))
    by_values += _measure_by_bytes(pool, stores, by_bytes)
    _measure_by_values(pool, stores, by_values)
    for check, result in zip(checks, results, strict=True):
        if check.reference is None and check.candidate.scheme:
            result.add(impossible_values.scan_codes(pool.backend.host, stores[0], check.candidate))
    return results


def _with_shared_scales(stores: Sequence[Store], checks: Sequence[Check]) -> Sequence[Store]:
    """Lets the candidate's store read from the source any shared scale that it lacks.

    A new shard may hold pieces of a table whose one scale goes into another shard, where its own check reads it back.
    """
    if len(stores) == 1:
        return stores
    candidate, source = stores
    borrowed = {}
    for check in checks:
        scale = check.candidate.overall_scale if check.candidate.inherits else None
        if scale and scale.tensor.name not in candidate.places:
            borrowed[scale.tensor.name] = source.places[scale.tensor.name]
    if not borrowed:
        return stores
    return Store({**candidate.places, **borrowed}), source


def _scan_companions(store: Store, weight: Weight, result: Measurement) -> None:
    companions = impossible_values.scan_companions(store, weight)
    result.findings = companions.findings
    result.shared_scale = companions.shared_scale
    result.input_scale = companions.input_scale


def _is_copy(check: Check) -> bool:
    """Whether the weight is unquantized, and should have the very bytes of its reference, if it has one."""
    weight = check.candidate
    reference = check.reference
    if weight.scheme:
        return False
    if reference is None:
        return True
    if not isinstance(reference, Weight) or reference.scheme or (reference.update and reference.update.terms):
        return False
    return reference.data.tensor.dtype == weight.data.tensor.dtype


def _holds_numbers(check: Check) -> bool:
    """Whether both sides are in formats that backends can decode."""
    if not check.candidate.format:
        return False
    return check.reference is None or all(weight.format for weight in weights_in(check.reference))


def _bytes_work(check: Check, size: int) -> Work[Check]:
    views = [as_bytes(check.candidate.data.tensor)]
    if isinstance(check.reference, Weight):
        views.append(as_bytes(check.reference.data.tensor))
    return Work(check, tuple(views), (check.candidate.format,), BYTE_ALIGNMENT, size=size)


def _values_work(check: Check, size: int) -> Work[Check]:
    views = (check.candidate, check.reference) if check.reference else (check.candidate,)
    return Work(check, views, (check.reversed,), size=size)


def _measure_by_bytes(pool: Pool, stores: Sequence[Store], pending: _Pending) -> _Pending:
    """Scans copies and compares their bytes. Returns those that differ, to be measured by value for how far off."""
    differing = []
    tallies = run_pass(pool, _compare_bytes, stores, [work for work, _ in pending], on_host=True)
    for (work, result), tally in zip(pending, tallies, strict=True):
        check = work.subject
        weight = check.candidate
        result.identical = not tally.flagged if check.reference else None
        if tally.peak == math.inf:
            result.add(*impossible_values.scan_floats(pool.backend.host, stores[0], weight))
        elif not tally.peak and weight.format and weight.parameters:
            result.add(impossible_values.all_zero(weight))
        if tally.flagged and _holds_numbers(check):
            differing.append((_values_work(check, size=0), result))
    return differing


def _measure_by_values(pool: Pool, stores: Sequence[Store], pending: _Pending) -> None:
    """Decodes weights, scans them and compares their values. Any in which something is amiss gets a closer look."""
    tallies = run_pass(pool, _compare_values, stores, [work for work, _ in pending])
    for (work, result), tally in zip(pending, tallies, strict=True):
        check = work.subject
        result.errors = tally.errors if check.reference else None
        if tally.flagged or tally.peak == math.inf or not tally.errors.is_reliable:
            _examine(pool, stores, check, result)
        if result.errors and check.reversed:
            result.errors = _with_sides_exchanged(result.errors)


def _compare_bytes(backend: Backend, stores: Sequence[Store], check: Check, span: Span) -> None:
    """Measures a tile of a copy's bytes, and flags the tally if they are not the reference's."""
    weight = check.candidate
    data = backend.buffer("tile", span.stop - span.start)
    stores[0].read(weight.data.tensor.name, span.start, data)
    if weight.format:
        backend.measure(FloatTile(data.view(carrier(weight.format))[None], weight.format))
    if isinstance(check.reference, Weight):
        reference_data = backend.buffer("reference", len(data))
        stores[1].read(check.reference.data.tensor.name, span.start, reference_data)
        backend.host.compare_bytes(data, reference_data)


def _compare_values(backend: Backend, stores: Sequence[Store], check: Check, span: Span) -> None:
    """Adds a tile's errors to the tally, or only its peak if there is no reference. A bad scale or code flags it."""
    try:
        stored = read_stored(backend, stores[0], check.candidate, span, "tile")
        tile = backend.upload(make_regular(stores[0], check.candidate, stored))
    except BrokenCheckpointError:
        backend.host.flag()
        return
    if not isinstance(stored, FloatTile):
        backend.host.scan_scales(stored.scales)
    if check.reference is None:
        backend.measure(tile)
        return
    reference_tile = backend.upload(read_tile(backend, stores[1], check.reference, span, "reference"))
    original, rounded = _original_and_rounded(check, tile, reference_tile)
    backend.compare(original, rounded)


def _original_and_rounded(check: Check, candidate: Tile, reference: Tile) -> tuple[Tile, Tile]:
    """Orders the two sides for a comparison. In a reversed check, it is the reference that was rounded."""
    return (candidate, reference) if check.reversed else (reference, candidate)


def _examine(pool: Pool, stores: Sequence[Store], check: Check, result: Measurement) -> None:
    """Measures a weight again the slow way, which names the place of a fault and holds at any magnitude."""
    result.errors = ErrorSums() if check.reference else None
    tiles = spans(check.candidate, Backend.tile_values, check.reference)
    for _, (errors, findings) in map_tiles(pool, _examine_tile, stores, [(check, tiles)]):
        if result.errors is None or errors is None:
            result.errors = None
        else:
            result.errors += errors
        result.add(*findings)


def _examine_tile(
    backend: Backend, stores: Sequence[Store], check: Check, span: Span
) -> tuple[ErrorSums | None, list[Finding | None]]:
    """Returns a tile's errors, or None if it has no reference or cannot be decoded, and what is wrong with it."""
    weight = check.candidate
    host = backend.host
    host.collect()  # discards whatever other work has left there
    try:
        stored = read_stored(host, stores[0], weight, span, "tile")
        tile = make_regular(stores[0], weight, stored)
    except BrokenCheckpointError as error:
        return None, [error.finding]
    findings = []
    if not isinstance(stored, FloatTile):
        findings.append(impossible_values.scan_scales(weight, stored))
    if check.reference is None:
        findings.append(impossible_values.non_finite(weight, span, tile))
        return None, findings
    reference_tile = read_tile(host, stores[1], check.reference, span, "reference")
    original, rounded = _original_and_rounded(check, tile, reference_tile)
    errors = host.errors(original, rounded)
    if not math.isfinite(errors.ee):
        finding = impossible_values.non_finite(weight, span, tile)
        if finding is None:
            finding = impossible_values.non_finite(check.reference, span, reference_tile, is_source=True)
        findings.append(finding)
    return errors, findings


def _with_sides_exchanged(errors: ErrorSums) -> ErrorSums:
    """Returns the sums with reference and candidate exchanged. The steps stay those of the quantized side's grid."""
    return ErrorSums(
        count=errors.count,
        xx=max(errors.xx + 2 * errors.xe + errors.ee, 0.0),
        xe=-(errors.xe + errors.ee),
        ee=errors.ee,
        largest=errors.largest,
        steps=errors.steps,
    )
