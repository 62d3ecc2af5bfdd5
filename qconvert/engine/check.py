"""Reading stored weights back: scanning them for impossible values, and comparing them with a reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from qconvert.backends.base import Array, Backend, Coded, Dense, Errors, Tile, carrier
from qconvert.checkpoint.store import Store
from qconvert.engine import values
from qconvert.engine.pool import Pool
from qconvert.engine.tiles import (
    Item,
    Span,
    byte_spans,
    is_single,
    position,
    read_numbers,
    read_stored,
    read_tile,
    regular,
    spans,
    wrong_constants,
)
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.plan.plan import Check
from qconvert.schemes.formats import BY_DTYPE, E8M0
from qconvert.schemes.scheme import TENSOR

AGAIN = "Convert the model again from a sound source"


@dataclass(slots=True)
class Outcome:
    errors: Errors | None = None  # None if nothing was compared by value
    identical: bool | None = None  # None unless both sides are dense tensors of one dtype
    findings: list[Finding] = field(default_factory=list)
    shared_scale: float | None = None  # its global or per-tensor scale
    input_scale: float | None = None


def work_size(check: Check) -> int:
    """What a check counts for in progress: the bytes of the source, or else its own."""
    weight = check.candidate
    if check.reference is None or isinstance(check.reference, Weight):
        return (check.reference or weight).nbytes
    first = weights_in(check.reference)[0]
    return first.nbytes * weight.parameters // max(first.parameters, 1)


def check_wave(pool: Pool, stored: Store, reference: Store | None, checks: Sequence[Check]) -> list[Outcome]:
    outcomes = [_companions(stored, check.candidate) for check in checks]
    by_bytes = [number for number, check in enumerate(checks) if _by_bytes(check)]

    def same_bytes(backend: Backend, item: Item) -> tuple[bool, Finding | None]:
        check, (_, start, stop) = checks[item[0]], item[1]
        own, same = backend.buffer("candidate", stop - start), True
        stored.read(check.candidate.data.tensor.name, start, own)
        if reference and isinstance(check.reference, Weight):
            other = backend.buffer("source", stop - start)
            reference.read(check.reference.data.tensor.name, start, other)
            word = np.uint8 if len(own) % 8 else np.uint64
            same = np.array_equal(own.view(word), other.view(word))
        pool.advance(stop - start)
        return same, _scan_dense(backend, check.candidate, own, start)

    items = [(n, span) for n in by_bytes for span in byte_spans(checks[n].candidate.nbytes, pool.tile_values)]
    for number in by_bytes:
        outcomes[number].identical = True if checks[number].reference else None
    for (number, _), (same, finding) in zip(items, pool.map(same_bytes, items), strict=True):
        outcomes[number].identical = outcomes[number].identical and same
        _add(outcomes[number], finding)

    def by_value(backend: Backend, item: Item) -> tuple[Errors | None, list[Finding | None]]:
        check, span = checks[item[0]], item[1]
        weight = check.candidate
        raw = read_stored(backend, stored, weight, span, "candidate")
        found = [_scan_scales(weight, raw)] if isinstance(raw, Coded) else []
        try:
            tile = regular(stored, weight, raw)
        except BrokenCheckpointError as error:
            return None, [error.finding]
        errors = None
        if reference and check.reference:
            other = read_tile(backend, reference, check.reference, span)
            errors = backend.compare(other, tile)
            if not math.isfinite(errors.ee):
                found.append(
                    _non_finite(weight, span, tile, "") or _non_finite(check.reference, span, other, "the source's ")
                )
        elif not math.isfinite(backend.amax(tile)):
            found.append(_non_finite(weight, span, tile, ""))
        if outcomes[item[0]].identical is None:
            batch, rows, _ = weight.geometry
            size = sizes[item[0]]
            done = [size * (span.matrix * rows + row) // (batch * rows) for row in (span.start, span.stop)]
            pool.advance(done[1] - done[0])
        return errors, found

    # Dense tensors that should have been copies, and are not, are also compared by value, to say how far off they are.
    numeric = [
        n
        for n, check in enumerate(checks)
        if _by_value(check) and (outcomes[n].identical is False or not _by_bytes(check))
    ]
    sizes = {number: work_size(checks[number]) for number in numeric}
    items = [(n, span) for n in numeric for span in spans(checks[n].candidate, pool.tile_values, checks[n].reference)]
    for number in numeric:
        outcomes[number].errors = Errors() if checks[number].reference else None
    for (number, _), (errors, found) in zip(items, pool.map(by_value, items), strict=True):
        outcome = outcomes[number]
        outcome.errors = outcome.errors and errors and outcome.errors + errors
        for finding in found:
            _add(outcome, finding)
    return outcomes


def _by_bytes(check: Check) -> bool:
    weight, other = check
    if weight.scheme or other is None:
        return weight.scheme is None
    return isinstance(other, Weight) and not other.scheme and other.data.tensor.dtype == weight.data.tensor.dtype


def _by_value(check: Check) -> bool:
    return all(weight.format for view in check if view for weight in weights_in(view))


def _add(outcome: Outcome, finding: Finding | None) -> None:
    """One finding of a kind is enough for a weight."""
    if finding and all((held.code, held.severity) != (finding.code, finding.severity) for held in outcome.findings):
        outcome.findings.append(finding)


def _non_finite(view: View, span: Span, tile: Tile, whose: str) -> Finding | None:
    place = values.first_beyond(values.decode(tile))
    if place is None:
        return None
    problem = f"{whose}{position(view, span, *place)} is NaN or infinite"
    return Finding("non-finite", weights_in(view)[0].name, problem, "It spreads to the model's every output", AGAIN)


def _scan_dense(backend: Backend, weight: Weight, data: Array, offset: int) -> Finding | None:
    format = weight.format
    if format is None:
        return None
    tile = Dense(data.view(carrier(format))[None], format)
    if math.isfinite(backend.amax(tile)):
        return None
    found = values.widen(tile)[0]
    is_nan = np.isnan(found)
    first = int((is_nan if is_nan.any() else np.isinf(found)).argmax()) + offset * 8 // format.bits
    place = [int(index) for index in np.unravel_index(first, weight.shape)]
    problem = f"the value at {place} is {'NaN' if is_nan.any() else 'infinite'}"
    # Masks and biases hold infinities on purpose; a layer's weight never does.
    if is_nan.any() or weight.name.endswith(".weight"):
        return Finding("non-finite", weight.name, problem, "It spreads to the model's every output", AGAIN)
    return Finding(
        "non-finite", weight.name, problem, "That is sound only in a mask", "Check that it is meant", "warning"
    )


def _scan_scales(weight: Weight, tile: Coded) -> Finding | None:
    """Positive floats order as their bits do, so two reductions pass nearly every tile."""
    bits, format = tile.scales.bits, tile.scales.format
    if weight.scale is None or (bits.max() <= format.top_code and (format == E8M0 or bits.min() > 0)):
        return None
    name, scales = weight.scale.tensor.name, values.widen(tile.scales)
    if not np.isfinite(scales).all():
        return Finding("bad-scale", name, "a scale is NaN or infinite", "Its whole block decodes to NaN", AGAIN)
    if (scales < 0).any() and not tile.element.is_integer:  # some integer quantizers do flip a block on purpose
        return Finding(
            "bad-scale", name, "a scale is negative", "Its block changes sign, or kernels ignore the sign", AGAIN
        )
    if (scales == 0).any():
        # An all-zero block may honestly have no scale. Under codes that are not zero, one was lost.
        unscaled = values.decode(
            Coded(tile.element, tile.columns, tile.codes, tile.block, values.as_tile(scales == 0), tile.zeros)
        )
        lost = tile.element.bits > 4 and bool(np.abs(unscaled).max() > 0)
        effect = "Its block decodes to zeros, and to NaN where an engine divides by it"
        return Finding(
            "bad-scale", name, "a scale is zero", effect, AGAIN, "error" if lost or not scales.any() else "warning"
        )
    return None


def _companions(store: Store, weight: Weight) -> Outcome:
    outcome = Outcome()
    if weight.scheme:
        outcome.findings.extend(_small_parts(store, weight, outcome))
    return outcome


def _small_parts(store: Store, weight: Weight, outcome: Outcome) -> Iterator[Finding]:
    assert weight.scheme
    shared = weight.global_scale or (weight.scale if weight.scheme.block == TENSOR else None)
    if shared and shared.tensor.dtype in BY_DTYPE and shared.tensor.nbytes:
        numbers = read_numbers(store, shared.tensor)
        if is_single(shared) and weight.parameters and math.isfinite(numbers[0]):
            outcome.shared_scale = float(numbers[0])
        if weight.global_scale and not ((numbers > 0) & np.isfinite(numbers)).all():
            yield Finding(
                "bad-scale", shared.tensor.name, f"it is {numbers.min()}", "The whole weight decodes wrongly", AGAIN
            )
    yield from wrong_constants(store, weight)
    for tensor, kind, content in weight.extras:
        if content is None and tensor.dtype in ("F32", "BF16", "F16") and tensor.nbytes:
            numbers = read_numbers(store, tensor)
            if not np.isfinite(numbers).all() or (kind != "other" and numbers[0] <= 0):
                yield Finding(
                    "bad-scale",
                    tensor.name,
                    f"it is {numbers.min()}",
                    "The layer's inputs become NaN or zero",
                    "Calibrate the model again",
                )
            elif kind != "other":
                outcome.input_scale = float(numbers[0])
