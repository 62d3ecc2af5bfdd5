"""The CPU backend: lays tiles out for the kernels, and calls them or records the calls."""

import hashlib
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any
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
from qconvert.backends.cpu import arguments as records
from qconvert.backends.cpu.arguments import DIGEST_PAGE_BYTES, TALLY, WORD_BYTES, Operand
from qconvert.backends.cpu.native import kernel
from qconvert.backends.cpu.operands import ALL_BITS, LANES, MAGNITUDE_MASK, SIGN_MASK, VECTOR_BYTES, TileType
from qconvert.backends.cpu.program import Argument, Program, blank_tallies, flatten, make_program, read_tallies, word
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import Candidates, Scaling

SLACK_BYTES = VECTOR_BYTES  # what a kernel may touch past a buffer's end. It is a cache line too
READ_BYTES = 1 << 18  # a buffer of this size stays in a core's own cache
DIGEST_KEYS = np.frombuffer(hashlib.shake_128(b"qconvert").digest(DIGEST_PAGE_BYTES), "<u4") | np.uint32(1)

# The mask and the flip with which `block_maxima` finds each of a block's extremes.
LARGEST_MAGNITUDE = (MAGNITUDE_MASK, 0)
GREATEST_VALUE = (ALL_BITS, 0)
DEPTH_BELOW_ZERO = (ALL_BITS, SIGN_MASK)


def in_panels(matrix: Array) -> Array:
    """Lays a matrix out for `multiply`, as FP32 panels of sixteen columns. Zeros fill the last panel."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % LANES)))
    panels = padded.reshape(len(matrix), -1, LANES).swapaxes(0, 1)
    return np.ascontiguousarray(panels, np.float32)


class CpuBackend(Backend):
    """Runs compiled kernels on the calling thread. It also does the work on bytes that every backend needs."""

    def __init__(self) -> None:
        super().__init__()
        self.host = self
        self._allocations: WeakValueDictionary[int, Bytes] = WeakValueDictionary()  # by their `id`
        self._tally = blank_tallies(1)
        self._recorded: list[Argument] | None = None  # while `record` runs, the calls so far
        self._one = self._with_slack("one", np.ones(1, np.float32))
        self._digest_keys = self._with_slack("keys", DIGEST_KEYS)

    def call(self, name: str, variant: tuple[object, ...], arguments: tuple[Any, ...]) -> None:
        """Calls a kernel with its record from `arguments.py`, or notes the call if it is recording.

        `variant` holds what the kernel is compiled for, such as its number formats.
        """
        compiled = kernel(name, *variant)
        flat = flatten(arguments)
        if self._recorded is None:
            words = array("q", map(word, flat))
            address, _ = words.buffer_info()
            compiled.call(address, word(self._tally))
        else:
            self._recorded += records.CallHeader(compiled.address, len(flat))
            self._recorded += flat

    def record(self, run_tile: Callable[[int], None], tiles: int, arrays: Sequence[Array]) -> Program:
        """Returns a program of the calls that `run_tile` makes for each tile's number, without making them.

        `arrays` are those that it gives to kernels, other than this backend's buffers.
        """
        first_tile = self._calls_of(run_tile, 0)
        last_tile = self._calls_of(run_tile, tiles - 1)
        return make_program(first_tile, last_tile, tiles, arrays, self._allocations)

    def collect(self) -> Tally:
        (tally,) = read_tallies(self._tally)
        self._tally.fill(0)
        return tally

    def flag(self) -> None:
        """Flags the tally, as a scan does when it finds something."""
        self._tally[0, TALLY.flagged // WORD_BYTES] = 1

    def measure(self, tile: Tile) -> None:
        tile_type, operand = self._operand(tile, "source")
        rows, columns = tile.shape
        arguments = records.BlockMaximaArguments(
            operand, rows, columns, block_rows=rows, block_columns=columns, out=None
        )
        self.call("scale_kernels.block_maxima", (tile_type, *LARGEST_MAGNITUDE), arguments)

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        scheme = scaling.scheme
        tile_type, operand = self._operand(x, "source")
        block = scheme.block_shape(*x.shape)
        grid = scheme.grid(*x.shape)
        blocks = grid[0] * grid[1]

        def block_extremes(buffer_name: str, extreme: tuple[int, int]) -> Bytes:
            out = self.buffer(buffer_name, 4 * blocks)
            arguments = records.BlockMaximaArguments(operand, *x.shape, *block, out)
            self.call("scale_kernels.block_maxima", (tile_type, *extreme), arguments)
            return out

        shared_amax = None if scheme.global_scale or scheme.zero_point else shared
        highs = depths = None
        if shared_amax is None:
            highs = block_extremes("highs", GREATEST_VALUE if scheme.is_asymmetric else LARGEST_MAGNITUDE)
        if scheme.is_asymmetric:
            depths = block_extremes("depths", DEPTH_BELOW_ZERO)

        scales = Scales(
            block,
            values=self._float_buffer("scales", grid, scaling.scale_format),
            zeros=self.buffer("zeros", blocks).reshape(grid) if scheme.zero_point else None,
            global_scale=shared if scheme.global_scale else None,
            global_divides=scaling.global_divides,
            biases=self._float_buffer("biases", grid, scaling.scale_format) if scheme.affine else None,
        )
        arguments = records.ChooseScalesArguments(
            highs=highs,
            depths=depths,
            blocks=blocks,
            scales_out=scales.values.bits,
            zeros_out=_zeros_or_biases(scales),
            shared_amax=shared_amax,
            global_scale=self._global_scale(scales),
            global_divides=scales.global_divides,
            power_carry=scaling.power_carry,
            boost=scaling.boost,
            divisor=scaling.divisor,
            floor=scaling.floor,
            top_code=scheme.element.top_code,
        )
        self.call("scale_kernels.choose_scales", (scaling.scale_format, scheme.zero_point, scheme.affine), arguments)
        return scales

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        element = scaling.scheme.element
        tile_type, operand = self._operand(x, "source")
        rows, columns = x.shape
        block_rows, block_columns = scales.block
        padded_columns = block_columns + -block_columns % LANES
        group_bytes = VECTOR_BYTES * block_rows * padded_columns
        if importance is not None and tile_type.ragged:
            importance = self._with_slack("importance", importance)
        best = self._float_buffer("searched", scales.values.shape, scales.values.format)
        biases = None if scales.biases is None else self._float_buffer("searched.biases", best.shape, best.format)
        arguments = records.SearchArguments(
            tile=operand,
            rows=rows,
            columns=columns,
            block_rows=block_rows,
            block_columns=block_columns,
            importance=importance,
            scratch=self.buffer("gathered", 2 * group_bytes + 3 * len(candidates.offsets) * VECTOR_BYTES),
            group_bytes=group_bytes,
            cost_gain=candidates.cost_gain,
            first_block=0,
            gather_kernel=kernel("search_kernels.gather_blocks", tile_type, not element.is_integer).address,
            blocks=best.bits.size,
            scales=scales.values.bits,
            zeros=_zeros_or_biases(scales),
            global_scale=self._global_scale(scales),
            global_divides=scales.global_divides,
            scales_out=best.bits,
            biases_out=None if biases is None else biases.bits,
            period=math.lcm(best.shape[1], LANES),
        )
        variant = (element, best.format, candidates.offsets, candidates.shifts)
        self.call("search_kernels.search_scales", variant, arguments)
        return Scales(scales.block, best, scales.zeros, scales.global_scale, scales.global_divides, biases)

    def weighted_squares(self, x: Tile, weights: Array) -> Array:
        """Returns each row's sum of squares, each times its column's weight. `weights` is padded with 16 zeros."""
        tile_type, operand = self._operand(x, "source")
        rows, columns = x.shape
        partial_sums = np.empty((rows, LANES), np.float32)
        arguments = records.WeightedSquaresArguments(operand, rows, columns, weights, out=partial_sums)
        self.call("search_kernels.weighted_squares", (tile_type,), arguments)
        sums: Array = partial_sums.sum(axis=1, dtype=np.float64)
        return sums

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        rows, columns = x.shape
        codes = self.buffer("codes", rows * code_bytes(element, columns)).reshape(rows, -1)
        encoded = QuantizedTile(element, columns, codes, scales)
        self._transcode(x, encoded, writes=True, compares=compare)
        return encoded

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        decoded = self._float_buffer("decoded", tile.shape, format)
        self._transcode(tile, decoded, writes=True, compares=compare)
        return decoded

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        self._transcode(reference, candidate, writes=False, compares=True, gain=gain)

    def scan_scales(self, scales: Scales) -> None:
        """Flags a scale that is not a positive number. Beside a bias it may be negative, as many of MLX's are."""
        stored = self._with_slack("scanned", scales.values.bits)
        may_be_negative = scales.biases is not None
        arguments = records.ScanScalesArguments(stored, stored.size)
        self.call("scale_kernels.scan_scales", (scales.values.format, may_be_negative), arguments)

    def compare_bytes(self, first: Bytes, second: Bytes) -> None:
        """Flags the tally if the two differ."""
        self.call("byte_kernels.compare_bytes", (), records.CompareBytesArguments(first, second, first.nbytes))

    def digest(self, data: Array, position: int, times: int = 1, signed: bool = False) -> None:
        """Adds to the tally's digest. `position` is the bytes' place in their tensor; `signed` flips their top bits."""
        arguments = records.DigestArguments(data, data.nbytes, position, self._digest_keys, times, flips_signs=signed)
        self.call("byte_kernels.digest", (), arguments)

    def digest_files(self, pieces: Sequence[tuple[int, int, int, int]]) -> list[int] | None:
        """Returns the digest of each piece, which has the fields of a `FilePiece`, or None if a read failed."""
        table = np.array(pieces, np.uint64)
        buffer = self.buffer("tile", READ_BYTES)
        self.collect()  # clears a flag that earlier work may have left
        arguments = records.DigestFilesArguments(table, len(table), self._digest_keys, buffer, READ_BYTES)
        self.call("byte_kernels.digest_files", (), arguments)
        if self.collect().flagged:
            return None
        digests: list[int] = table[:, records.FilePiece._fields.index("stop")].tolist()
        return digests

    def flip_signs(self, codes: Bytes, out: Bytes) -> Bytes:
        """Converts 8-bit codes between offset binary and two's complement, and returns `out`."""
        self.call("byte_kernels.flip_signs", (), records.FlipSignsArguments(codes, codes.size, out))
        return out

    def multiply(self, left: Array, panels: Array) -> Array:
        """Returns FP32 rows times a matrix from `in_panels`. The result has the panels' padding."""
        left = np.ascontiguousarray(left, np.float32)
        rows, rank = left.shape
        out_row_bytes = len(panels) * VECTOR_BYTES
        out = self.buffer("product", rows * out_row_bytes).view(np.float32).reshape(rows, -1)
        arguments = records.MultiplyArguments(left, panels, out, rows, rank, out_row_bytes)
        self.call("product_kernels.multiply", (), arguments)
        return out

    def _calls_of(self, run_tile: Callable[[int], None], number: int) -> list[Argument]:
        calls: list[Argument] = []
        self._recorded = calls
        try:
            run_tile(number)
        finally:
            self._recorded = None
        return calls

    def _transcode(self, source: Tile, target: Tile, *, writes: bool, compares: bool, gain: float = 1.0) -> None:
        source_type, source_operand = self._operand(source, "source")
        target_type, target_operand = self._operand(target, "target")
        rows, columns = source.shape
        variant = (source_type, target_type, writes, compares, gain != 1)
        arguments = records.TranscodeArguments(source_operand, target_operand, rows, columns, gain)
        self.call("transcode_kernel.transcode", variant, arguments)

    def _operand(self, tile: Tile, role: str) -> tuple[TileType, Operand]:
        """Readies a tile for a kernel, in buffers that are named after its role in the call."""
        columns = tile.shape[1]
        ragged = columns % LANES > 0
        data = tile.bits if isinstance(tile, FloatTile) else tile.codes
        row_bytes = data.shape[1] * data.itemsize
        if ragged or not data.flags.c_contiguous:
            data = self._with_slack(f"kernel.{role}.data", data)
        if isinstance(tile, FloatTile):
            return TileType(tile.format, ragged=ragged), Operand(data, row_bytes)

        scales = tile.scales
        block_rows, block_columns = scales.block
        steps = self._widen(f"kernel.{role}.steps", scales.values, self._global_scale(scales), scales.global_divides)
        zeros = None
        if scales.biases is not None:
            zeros = self._widen(f"kernel.{role}.biases", scales.biases, self._one, global_divides=False)
        elif scales.zeros is not None:
            zeros = self._with_slack(f"kernel.{role}.zeros", scales.zeros)
        tile_type = TileType(
            tile.element,
            quantized=True,
            grouped=block_columns < columns,
            zero_point=scales.zeros is not None,
            ragged=ragged,
            biased=scales.biases is not None,
        )
        column_shift = block_columns.bit_length() - 1
        blocks_across = -(-columns // block_columns)
        return tile_type, Operand(data, row_bytes, steps, zeros, block_rows, column_shift, blocks_across)

    def _widen(self, name: str, scales: FloatTile, global_scale: Array, global_divides: bool) -> Bytes:
        """Returns a buffer that holds scales or biases in FP32, with the global scale folded in."""
        stored = self._with_slack(f"{name}.stored", scales.bits)
        wide = self.buffer(name, 4 * stored.size)
        arguments = records.WidenScalesArguments(stored, stored.size, wide, global_scale, global_divides)
        self.call("scale_kernels.widen_scales", (scales.format,), arguments)
        return wide

    def _global_scale(self, scales: Scales) -> Array:
        return self._one if scales.global_scale is None else scales.global_scale

    def _float_buffer(self, name: str, shape: tuple[int, int], format: Format) -> FloatTile:
        bits = self.buffer(name, shape[0] * shape[1] * format.bits // 8)
        return FloatTile(bits.view(carrier(format)).reshape(shape), format)

    def _allocate(self, size: int) -> Bytes:
        """Returns at least `size` bytes that begin on a cache line, and have slack after them.

        Programs keep outgrown buffers alive, so sizes go up in strides: to a power of two, or one and a half times one.
        """
        stride = 1 << max(size.bit_length() - 2, 0)
        size += -size % stride
        allocation = np.empty(size + 2 * SLACK_BYTES, np.uint8)
        self._allocations[id(allocation)] = allocation
        start = -word(allocation) % SLACK_BYTES
        return allocation[start : start + size]

    def _with_slack(self, name: str, data: Array) -> Array:
        """Returns the array if it lies in one of this backend's buffers, which have slack, or else a copy that does.

        A replay would leave the copying out, so the arrays that a program is given must have slack already.
        """
        if id(data.base) in self._allocations or self._recorded is not None:
            return data
        copy = self.buffer(name, data.nbytes).view(data.dtype).reshape(data.shape)
        copy[...] = data
        return copy


def _zeros_or_biases(scales: Scales) -> Array | None:
    return scales.zeros if scales.biases is None else scales.biases.bits
