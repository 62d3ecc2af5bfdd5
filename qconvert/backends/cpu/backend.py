"""The CPU backend: lays tiles out for the kernels, and calls them or records the calls."""

import hashlib
import math
from array import array
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from qconvert.backends.base import (
    Array,
    Backend,
    Bytes,
    FloatTile,
    QuantizedTile,
    Scales,
    Tally,
    Tile,
    carrier,
    code_bytes,
)
from qconvert.backends.cpu.native import kernel
from qconvert.backends.cpu.operands import FLAGGED, LANES, MAGNITUDE, SIGN, Kind
from qconvert.backends.cpu.program import Argument, Program, blank_tallies, read_tallies, word
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import Candidates, Scaling

SLACK = 4 * LANES  # what a kernel may touch past a buffer's end
READ_BYTES = 1 << 18  # it stays in a core's own cache
DIGEST_KEYS = np.frombuffer(hashlib.shake_128(b"qconvert").digest(4096), "<u4") | np.uint32(1)


def in_panels(matrix: Array) -> Array:
    """Each run of lanes' columns together, with zeros to fill the last."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % LANES)))
    return np.ascontiguousarray(padded.reshape(len(matrix), -1, LANES).swapaxes(0, 1), np.float32)


class CpuBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.host = self
        self._owned = WeakValueDictionary[int, Bytes]()
        self._tally = blank_tallies(1)
        self._recorded: list[Argument] | None = None
        self._one, self._keys = self._own("one", np.ones(1, np.float32)), self._own("keys", DIGEST_KEYS)

    def _allocate(self, size: int) -> Bytes:
        """On a cache line, with slack. Programs keep outgrown buffers alive, so sizes go up in strides."""
        size += -size % (1 << max(size.bit_length() - 2, 0))
        whole = np.empty(size + 2 * SLACK, np.uint8)
        self._owned[id(whole)] = whole
        return whole[-word(whole) % SLACK :][:size]

    def _own(self, slot: str, held: Array) -> Array:
        """The array itself if it has slack, or else a copy that has. A program's own arrays must have it."""
        if id(held.base) in self._owned or self._recorded is not None:
            return held
        copy = self.buffer(slot, held.nbytes).view(held.dtype).reshape(held.shape)
        copy[...] = held
        return copy

    def call(self, name: str, variant: tuple[object, ...], *arguments: Argument) -> None:
        compiled = kernel(name, *variant)
        if self._recorded is None:
            words = array("q", map(word, arguments))
            compiled.call(words.buffer_info()[0], word(self._tally))
        else:
            self._recorded += (compiled.address, len(arguments), *arguments)

    def record(self, tile: Callable[[int], None], tiles: int, arrays: Sequence[Array]) -> Program:
        """What `tile` calls, given a tile's number, without doing it."""
        ends = list[Argument](), list[Argument]()
        try:
            for self._recorded, number in zip(ends, (0, tiles - 1), strict=True):
                tile(number)
        finally:
            self._recorded = None
        return Program(*ends, tiles, arrays, self._owned)

    def collect(self) -> Tally:
        (tally,) = read_tallies(self._tally)
        self._tally.fill(0)
        return tally

    def measure(self, tile: Tile) -> None:
        kind, operand = self._operand(tile, "a")
        self.call("kernels.maxima", (kind, MAGNITUDE, 0), *operand, *tile.shape, *tile.shape, None)

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        scheme, (kind, operand) = scaling.scheme, self._operand(x, "a")
        block, grid = scheme.block_shape(*x.shape), scheme.grid(*x.shape)
        overall, given = (shared, None) if scheme.global_scale else (None, None if scheme.zero_point else shared)

        def extremes(slot: str, mask: int, flip: int) -> Bytes:
            out = self.buffer(slot, 4 * grid[0] * grid[1])
            self.call("kernels.maxima", (kind, mask, flip), *operand, *x.shape, *block, out)
            return out

        highs = extremes("highs", -1 if scheme.is_asymmetric else MAGNITUDE, 0) if given is None else None
        lows = extremes("lows", -1, SIGN) if scheme.is_asymmetric else None
        values = self._floats("scales", grid, scaling.scale_format)
        zeros = self.buffer("zeros", values.bits.size).reshape(grid) if scheme.zero_point else None
        biases = self._floats("biases", grid, scaling.scale_format) if scheme.affine else None
        scales = Scales(block, values, zeros, overall, scaling.global_divides, biases)
        self.call(
            "kernels.choose_scales",
            (scaling.scale_format, scheme.zero_point, scheme.affine),
            *(highs, lows, values.bits.size, values.bits, biases.bits if biases else zeros, given),
            *(
                *self._overall(scales),
                scaling.power_carry,
                scaling.boost,
                scaling.divisor,
                scaling.floor,
                scheme.element.top_code,
            ),
        )
        return scales

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        (kind, operand), (height, width) = self._operand(x, "a"), scales.block
        size = 4 * LANES * height * (width + -width % LANES)
        if importance is not None and kind.ragged:
            importance = self._own("importance", importance)
        best = self._floats("searched", scales.values.shape, scales.values.format)
        biases = scales.biases and self._floats("searched.biases", best.shape, best.format)
        element = scaling.scheme.element
        gather = kernel("search_kernels.gather_blocks", kind, not element.is_integer)
        period = math.lcm(best.shape[1], LANES)  # after so many blocks, a group of them lies over the same columns
        self.call(
            "search_kernels.search_scales",
            (element, best.format, candidates.offsets, candidates.shifts),
            *(*operand, *x.shape, height, width, importance, self.buffer("turned", 2 * size), size),
            *(candidates.cost_gain, 0, gather.address, best.bits.size),
            *(scales.values.bits, scales.biases.bits if scales.biases else scales.zeros, *self._overall(scales)),
            *(best.bits, biases.bits if biases else None, period),
        )
        return Scales(scales.block, best, scales.zeros, scales.global_scale, scales.global_divides, biases)

    def weighted_squares(self, x: Tile, weights: Array) -> Array:
        """For each row, the sum of its squares, each times its column's weight. `weights` is padded with 16 zeros."""
        kind, operand = self._operand(x, "a")
        partial_sums = np.empty((x.shape[0], LANES), np.float32)
        self.call("search_kernels.weighted_squares", (kind,), *operand, *x.shape, weights, partial_sums)
        sums: Array = partial_sums.sum(axis=1, dtype=np.float64)
        return sums

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        rows, columns = x.shape
        codes = self.buffer("codes", rows * code_bytes(element, columns)).reshape(rows, -1)
        self._transcode(x, result := QuantizedTile(element, columns, codes, scales), True, compare)
        return result

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        self._transcode(tile, result := self._floats("decoded", tile.shape, format), True, compare)
        return result

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        self._transcode(reference, candidate, False, True, gain)

    def scan_scales(self, scales: Scales) -> None:
        """Flags any that is not a positive number. Beside a bias it may be negative: MLX turns many blocks round."""
        values, signed = scales.values, scales.biases is not None
        self.call("kernels.scan_scales", (values.format, signed), self._own("scanned", values.bits), values.bits.size)

    def compare_bytes(self, first: Bytes, second: Bytes) -> None:
        """Flags a difference."""
        self.call("byte_kernels.compare_bytes", (), first, second, first.nbytes)

    def digest(self, data: Array, position: int, times: int = 1, signed: bool = False) -> None:
        """Adds to the tally's digest. `position` is the bytes' place in their tensor; `signed` flips their top bits."""
        self.call("byte_kernels.digest", (), data, data.nbytes, position, self._keys, times, signed)

    def digest_files(self, pieces: Sequence[tuple[int, int, int, int]]) -> list[int] | None:
        """For each descriptor, tensor's offset, and start and stop within the tensor. None if a read failed."""
        rows, buffer = np.array(pieces, np.uint64), self.buffer("tile", READ_BYTES)
        self.collect()
        self.call("byte_kernels.digest_files", (), rows, len(rows), self._keys, buffer, READ_BYTES)
        return None if self.collect().flagged else rows[:, 3].tolist()

    def flip_signs(self, codes: Bytes, out: Bytes) -> Bytes:
        """Between offset binary and two's complement."""
        self.call("byte_kernels.flip_signs", (), codes, codes.size, out)
        return out

    def multiply(self, left: Array, panels: Array) -> Array:
        """FP32 rows, times a matrix from `in_panels`. The result has the panels' padding."""
        left = np.ascontiguousarray(left, np.float32)
        out = self.buffer("product", 4 * len(left) * len(panels) * LANES).view(np.float32).reshape(len(left), -1)
        self.call("product_kernels.multiply", (), left, panels, out, *left.shape, out[0].nbytes)
        return out

    def flag(self) -> None:
        self._tally[0, FLAGGED // 8] = 1

    def _floats(self, slot: str, shape: tuple[int, int], format: Format) -> FloatTile:
        bits = self.buffer(slot, shape[0] * shape[1] * format.bits // 8)
        return FloatTile(bits.view(carrier(format)).reshape(shape), format)

    def _overall(self, scales: Scales) -> tuple[Array, bool]:
        return self._one if scales.global_scale is None else scales.global_scale, scales.global_divides

    def _transcode(self, source: Tile, target: Tile, writes: bool, compares: bool, gain: float = 1.0) -> None:
        (source_kind, first), (kind, second) = self._operand(source, "a"), self._operand(target, "b")
        variant = source_kind, kind, writes, compares, gain != 1
        self.call("kernels.transcode", variant, *first, *second, *source.shape, gain)

    def _operand(self, tile: Tile, slot: str) -> tuple[Kind, tuple[Argument, ...]]:
        """What a kernel is compiled for, and the fields of an `Operand`."""
        columns, data = tile.shape[1], tile.bits if isinstance(tile, FloatTile) else tile.codes
        ragged, stride = columns % LANES > 0, data.shape[1] * data.itemsize
        data = self._own(f"{slot}.data", data) if ragged or not data.flags.c_contiguous else data
        if isinstance(tile, FloatTile):
            return Kind(tile.format, ragged=ragged), (data, stride, None, None, 1, 0, 0)
        scales, (height, width) = tile.scales, tile.scales.block
        steps = self._widened(f"{slot}.steps", scales.values, *self._overall(scales))
        zeros = None if scales.zeros is None else self._own(f"{slot}.zeros", scales.zeros)
        kind = Kind(tile.element, True, width < columns, zeros is not None, ragged, scales.biases is not None)
        zeros = self._widened(f"{slot}.biases", scales.biases, self._one, False) if scales.biases else zeros
        return kind, (data, stride, steps, zeros, height, width.bit_length() - 1, -(-columns // width))

    def _widened(self, slot: str, grid: FloatTile, overall: Array, divides: bool) -> Bytes:
        stored = self._own(f"{slot}.stored", grid.bits)
        wide = self.buffer(slot, 4 * stored.size)
        self.call("kernels.widen_scales", (grid.format,), stored, stored.size, wide, overall, divides)
        return wide
