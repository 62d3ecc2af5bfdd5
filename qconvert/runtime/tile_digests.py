"""Digests of tensors: from their bytes in a file, and from the tiles that make them, before those are written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qconvert.backends.base import Array, Backend, FloatTile, Tile
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Extent, Store
from qconvert.plan.files.sharding import batches
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles.cutting import Span
from qconvert.runtime.tiles.stored_forms import is_single
from qconvert.weights.packing import PLAIN, SIGNED, Part
from qconvert.weights.weight import View, Weight, weights_in

CALL_BYTES = 16 << 20  # digested by one native call
MODULUS = 1 << 64
# A weight's digest is the sum of its parts', each times an odd number, so that it matters which part holds what.
DATA_FACTOR = 1
SCALE_FACTOR = 0x1E3779B97F4A7C15
ZERO_FACTOR = 0x3F58476D1CE4E5B9  # for biases too
GLOBAL_FACTOR = 0x14D049BB133111EB
_PART_FACTORS = (DATA_FACTOR, SCALE_FACTOR, ZERO_FACTOR, ZERO_FACTOR, GLOBAL_FACTOR)  # in the order of `Weight.places`

_Piece = tuple[str, int, int]  # a tensor's name, and the start and stop of some of its bytes


class DigestedSide(NamedTuple):
    """One checkpoint's share of a batch of checks."""

    store: Store
    extents: Sequence[Extent]
    views: Iterable[View | None]  # one for each check
    is_source: bool


def digest_tensors(pool: Pool, store: Store, names: Iterable[str]) -> dict[str, int]:
    """Reads each named tensor, and returns the digests of their stored bytes."""
    digests = dict.fromkeys(names, 0)
    pieces: list[_Piece] = []
    for name in digests:
        size = store.places[name].size
        for start in range(0, size, CALL_BYTES):
            pieces.append((name, start, min(start + CALL_BYTES, size)))
    tasks = list(batches(pieces, lambda piece: piece[2] - piece[1], CALL_BYTES))
    results = pool.map(lambda backend, task: _digest_pieces(backend, store, task), tasks)
    for task, piece_digests in zip(tasks, results, strict=True):
        for (name, _, _), digest in zip(task, piece_digests, strict=True):
            digests[name] = (digests[name] + digest) % MODULUS
    return digests


def _digest_pieces(backend: Backend, store: Store, pieces: Sequence[_Piece]) -> list[int]:
    """Digests pieces in one native call. If a read fails there, Python reads again, to get through or to name it."""
    ranges = []
    for name, start, stop in pieces:
        place = store.places[name]
        ranges.append((place.descriptor, place.offset, start, stop))
    if digests := backend.host.digest_files(ranges):
        return digests
    digests = []
    for name, start, stop in pieces:
        data = backend.host.buffer("tile", stop - start)
        store.read(name, start, data)
        backend.host.digest(data, start)
        digests.append(backend.host.collect().digest)
    return digests


def digest_tile(backend: Backend, weight: Weight, span: Span, tile: Tile) -> None:
    """Adds a tile's digest to the host's tally.

    The sum over a weight is the same however it is cut, since a number that serves every row counts once for each row.
    """
    data = tile.bits if isinstance(tile, FloatTile) else tile.codes
    first_row = span.matrix * weight.geometry[1] + span.start
    backend.host.digest(data, first_row * data[0].nbytes, DATA_FACTOR, weight.data.packing == SIGNED)
    if not weight.scheme or isinstance(tile, FloatTile):
        return
    block_height = weight.scheme.block[0]
    scales = tile.scales

    def digest_part(part: Part, grid: Array, factor: int) -> None:
        if block_height and factor != GLOBAL_FACTOR:
            grid_height = -(-weight.geometry[1] // block_height)
            offset = (span.matrix * grid_height + span.start // block_height) * grid[0].nbytes
        else:
            offset = 0 if is_single(part) else span.matrix * grid.nbytes
            factor = _as_int64(factor * (span.stop - span.start))
        backend.host.digest(grid, offset, factor, part.packing == SIGNED)

    if weight.scale:
        digest_part(weight.scale, scales.values.bits, SCALE_FACTOR)
    if weight.zero and scales.zeros is not None:
        digest_part(weight.zero, scales.zeros, ZERO_FACTOR)
    if weight.bias and scales.biases:
        digest_part(weight.bias, scales.biases.bits, ZERO_FACTOR)
    if weight.global_scale and scales.global_scale is not None:
        digest_part(weight.global_scale, scales.global_scale, GLOBAL_FACTOR)


def _as_int64(number: int) -> int:
    """Returns the signed 64-bit integer that equals the number modulo 2⁶⁴, which is what a kernel takes."""
    return (number + MODULUS // 2) % MODULUS - MODULUS // 2


def digest_of_tiles(weight: Weight, tensor_digests: Mapping[str, int]) -> int | None:
    """Returns what `digest_tile` would sum to over a weight, from the digests of its stored tensors.

    It is None if those tensors' rows are packed or rearranged, so that their bytes are not the tiles'.
    """
    blocks_span_all_rows = not (weight.scheme and weight.scheme.block[0])
    total = 0
    for part, factor in zip(weight.places, _PART_FACTORS, strict=False):
        if part is None:
            continue
        if part.packing is not PLAIN and part.packing not in (PLAIN, SIGNED):
            return None
        serves_every_row = factor == GLOBAL_FACTOR or (factor != DATA_FACTOR and blocks_span_all_rows)
        if serves_every_row:
            batch, rows, _ = weight.geometry
            factor *= batch * rows if is_single(part) else rows
        total += factor * tensor_digests[part.tensor.name]
    return total % MODULUS


def check_digests(pool: Pool, side: DigestedSide, results: Sequence[Measurement]) -> None:
    """Adds a finding to the result of each view that has a tensor whose bytes do not give its stored digest."""
    expected = {extent.name: extent for extent in side.extents if extent.digest is not None}
    digests = digest_tensors(pool, side.store, expected)
    damaged = {name: extent for name, extent in expected.items() if digests[name] != extent.digest}
    if not damaged:
        return
    for view, result in zip(side.views, results, strict=True):
        if view is None:
            continue
        for weight in weights_in(view):
            extents = [damaged[tensor.name] for tensor in weight.tensors if tensor.name in damaged]
            findings = [_changed_tensor(extent, side.is_source) for extent in extents]
            result.findings = (*result.findings, *findings)


def _changed_tensor(extent: Extent, is_source: bool) -> Finding:
    subject = "the source's tensor" if is_source else "it"
    return Finding(
        FindingCode.DIGEST,
        extent.name,
        problem=f"{subject} has changed since qconvert wrote it, by the digest in {extent.file}",
        effect="The model loads, and computes with wrong weights",
        mend="Copy or download that file again",
    )
