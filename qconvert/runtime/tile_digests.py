"""Digests of tensors: from their bytes in a file, and from the tiles that make them, before those are written."""

from collections.abc import Iterable, Mapping, Sequence

from qconvert.backends.base import Backend, FloatTile, Tile
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Extent, Store
from qconvert.plan.files.sharding import batches
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span, is_single
from qconvert.weights.packing import PLAIN, SIGNED
from qconvert.weights.weight import View, Weight, weights_in

CALL_BYTES = 16 << 20
MODULUS = 1 << 64
# A weight's digest is the sum of its parts', each times an odd number, so that it matters which part holds what.
SCALE, ZERO, GLOBAL = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB


def digest_tensors(pool: Pool, store: Store, names: Iterable[str]) -> dict[str, int]:
    digests, places = dict.fromkeys(names, 0), store.places
    pieces = [
        (name, start, min(start + CALL_BYTES, size))
        for name in digests
        for size in (places[name].size,)
        for start in range(0, size, CALL_BYTES)
    ]

    def run(backend: Backend, some: list[tuple[str, int, int]]) -> list[int]:
        found = backend.host.digest_files([(*places[name][:2], start, stop) for name, start, stop in some])
        return found or [_digest_slowly(backend, store, *piece) for piece in some]

    calls = list(batches(pieces, lambda piece: piece[2] - piece[1], CALL_BYTES))
    for some, found in zip(calls, pool.map(run, calls), strict=True):
        for (name, _, _), digest in zip(some, found, strict=True):
            digests[name] = (digests[name] + digest) % MODULUS
    return digests


def _digest_slowly(backend: Backend, store: Store, name: str, start: int, stop: int) -> int:
    """After a failed read, since Python either gets through or names the fault."""
    store.read(name, start, data := backend.host.buffer("tile", stop - start))
    backend.host.digest(data, start)
    return backend.host.collect().digest


def digest_tile(backend: Backend, weight: Weight, span: Span, tile: Tile) -> None:
    """The sum over a weight is the same however it is cut: a number that serves every row counts once for each."""
    row, rows = span.matrix * weight.geometry[1] + span.start, span.stop - span.start
    data, digest = tile.bits if isinstance(tile, FloatTile) else tile.codes, backend.host.digest
    digest(data, row * data[0].nbytes, 1, weight.data.packing == SIGNED)
    if not weight.scheme or isinstance(tile, FloatTile):
        return
    height, scales = weight.scheme.block[0], tile.scales
    grids = (weight.scale, scales.values.bits, SCALE), (weight.zero, scales.zeros, ZERO)
    biases = weight.bias, scales.biases.bits if scales.biases else None, ZERO
    for part, grid, factor in (*grids, biases, (weight.global_scale, scales.global_scale, GLOBAL)):
        if part is None or grid is None:
            continue
        if height and factor != GLOBAL:
            band = span.matrix * -(-weight.geometry[1] // height) + span.start // height
            digest(grid, band * grid[0].nbytes, factor, part.packing == SIGNED)
        else:
            times = (factor * rows + MODULUS // 2) % MODULUS - MODULUS // 2
            digest(grid, 0 if is_single(part) else span.matrix * grid.nbytes, times, part.packing == SIGNED)


def digest_of_tiles(weight: Weight, stored: Mapping[str, int]) -> int | None:
    """What `digest_tile` would sum to, from the digests of its tensors. None if their rows are rearranged."""
    total, by_bands = 0, weight.scheme and weight.scheme.block[0]
    for part, factor in zip(weight.places, (1, SCALE, ZERO, ZERO, GLOBAL), strict=False):
        if part is None:
            continue
        if part.packing is not PLAIN and part.packing not in (PLAIN, SIGNED):
            return None
        if factor == GLOBAL or not (factor == 1 or by_bands):
            batch, rows, _ = weight.geometry
            factor *= rows * (batch if is_single(part) else 1)
        total += factor * stored[part.tensor.name]
    return total % MODULUS


def check_digests(
    pool: Pool,
    store: Store,
    extents: Sequence[Extent],
    views: Iterable[View | None],
    results: Sequence[Measurement],
    is_source: bool = False,
) -> None:
    """Adds a finding to the result of each view that has a damaged tensor."""
    expected = {extent.name: extent.digest for extent in extents if extent.digest is not None}
    damaged = {name for name, digest in digest_tensors(pool, store, expected).items() if digest != expected[name]}
    files = {extent.name: extent.file for extent in extents if extent.name in damaged}
    for view, result in zip(views, results, strict=True) if damaged else ():
        for tensor in (tensor for weight in (weights_in(view) if view else ()) for tensor in weight.tensors):
            if tensor.name in damaged:
                what = "the source's tensor" if is_source else "it"
                problem = f"{what} has changed since qconvert wrote it, by the digest in {files[tensor.name]}"
                effect, mend = "The model loads, and computes with wrong weights", "Copy or download that file again"
                result.findings = (*result.findings, Finding(FindingCode.DIGEST, tensor.name, problem, effect, mend))
