"""What a backend takes and gives."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qconvert.schemes.formats import F16, Format
from qconvert.schemes.scaling import Candidates, Scaling

if TYPE_CHECKING:
    from qconvert.backends.cpu.backend import CpuBackend

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

# These records are never changed. They are not frozen, because that triples their cost, and each tile makes several.


@dataclass(slots=True)
class FloatTile:
    """A C-contiguous matrix of raw bit patterns, in the unsigned dtype that `carrier(format)` gives."""

    bits: Array
    format: Format

    @property
    def shape(self) -> tuple[int, int]:
        return self.bits.shape[0], self.bits.shape[1]


@dataclass(slots=True)
class Scales:
    block: tuple[int, int]  # its width is a power of two from 16 up, or covers the row
    values: FloatTile  # one a block, as they are stored
    zeros: Bytes | None = None
    global_scale: Array | None = None  # one FP32 number, always in the host's memory
    global_divides: bool = False
    biases: FloatTile | None = None  # like `values`. With them, the zero point is 0


@dataclass(slots=True)
class QuantizedTile:
    """value = (code − zero point) × (scale combined with the global scale) + bias, in FP32."""

    element: Format
    columns: int
    codes: Bytes  # C-contiguous. 4-bit codes go two to a byte, even column low; others take a byte each
    scales: Scales

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.columns


Tile = FloatTile | QuantizedTile


@dataclass(slots=True)
class ErrorSums:
    """Sums over reference values x and errors e = candidate − x. They add up over tiles."""

    count: int = 0
    xx: float = 0.0
    xe: float = 0.0
    ee: float = 0.0  # not finite if either side holds a NaN or an infinity; the other fields then mean nothing
    largest: float = 0.0  # |e|
    steps: float = 0.0  # the worst |e| in steps of the candidate's grid, x being first clamped into its range
    clipped: int = 0  # x more than half a step outside that range
    flushed: int = 0  # x that is not zero and became zero

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.count + other.count,
            self.xx + other.xx,
            self.xe + other.xe,
            self.ee + other.ee,
            max(self.largest, other.largest),
            max(self.steps, other.steps),
            self.clipped + other.clipped,
            self.flushed + other.flushed,
        )

    @property
    def is_reliable(self) -> bool:
        """Kernels sum in FP32, where the squares of very large or very small weights do not fit."""
        return math.isfinite(self.xx + self.ee) and (self.xx > 1e-20 or not self.largest)


@dataclass(slots=True)
class Tally:
    """What calls have found since it was last collected."""

    errors: ErrorSums = field(default_factory=ErrorSums)
    peak: float = 0.0  # the largest magnitude that was measured or decoded; infinite if any value was not finite
    digest: int = 0
    flagged: bool = False  # a scan found something, which the caller is to look into

    def __add__(self, other: "Tally") -> "Tally":
        digest = (self.digest + other.digest) % 2**64
        return Tally(self.errors + other.errors, max(self.peak, other.peak), digest, self.flagged or other.flagged)


class Backend(ABC):
    """One worker thread's arithmetic. Tiles are never empty.

    A call queues work, and tells nothing: what it finds goes to the tally, NaN and overflow included. The arithmetic
    takes and gives tiles in the backend's own memory. A result holds until the same method is called again.
    """

    tile_values = 1 << 21
    takes_biases = True
    is_remote = False  # it computes on copies in another device's memory

    def __init__(self) -> None:
        self._buffers: dict[str, Bytes] = {}

    @cached_property
    def host(self) -> "CpuBackend":
        """For the work on bytes that goes with reading and writing them."""
        from qconvert.backends.cpu.backend import CpuBackend

        return CpuBackend()

    @cached_property
    def aside(self) -> "CpuBackend":
        """For values that are only on their way to a tile, and so must stay out of the tally."""
        return type(self.host)()

    def able(self, affine: bool) -> "Backend":
        """Itself, or the CPU's if the work is in an affine scheme and it has no kernels for those."""
        return self.host if affine and not self.takes_biases else self

    def buffer(self, slot: str, size: int) -> Bytes:
        """`size` reusable bytes of the host's memory, which this backend reads quickly."""
        held = self._buffers.get(slot)
        if held is None or held.size < size:
            held = self._buffers[slot] = self._allocate(size)
        return held[:size]

    def _allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def upload(self, tile: Tile) -> Tile:
        """The host's arrays must stay as they are until the next `download` or `collect`."""
        return tile

    def download(self, tile: Tile) -> Tile:
        """Waits for the tile."""
        return tile

    @abstractmethod
    def collect(self) -> Tally:
        """Waits for the tally, and starts a new one."""

    @abstractmethod
    def measure(self, tile: Tile) -> None:
        """Raises the tally's peak."""

    @abstractmethod
    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        """From each block's extremes.

        A scheme that `shares_scale` needs `shared`, one FP32 number in the host's memory: its global scale, or else
        the magnitude that stands in for the tile's own. A scheme with zero points goes by the tile's own all the same.
        """

    @abstractmethod
    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        """For each block, the candidate of least error. `importance` weighs columns: FP32, at most 1, on the host."""

    @abstractmethod
    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        """Round to nearest. With `compare`, the stored codes and scales are decoded again and compared with `x`."""

    @abstractmethod
    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        """Round once to BF16, F16 or F32, and `measure` the values before that. `compare` is as in `encode`."""

    @abstractmethod
    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        """Adds to the tally's errors. x and e are multiplied by `gain`, a power of two, in all but `steps`."""

    def amax(self, tile: Tile) -> float:
        """`measure` and `collect` in one."""
        self.measure(tile)
        return self.collect().peak

    def errors(self, reference: Tile, candidate: Tile) -> ErrorSums:
        """`compare` and `collect` in one, reliably at any magnitude."""
        size = max(self.amax(reference), self.amax(candidate))
        if size == math.inf:
            return ErrorSums(math.prod(reference.shape), ee=math.nan)
        gain = 1.0 if 1e-8 < size < 1e8 else 2.0 ** -min(max(math.frexp(size)[1], -126), 126)
        self.compare(reference, candidate, gain)
        e = self.collect().errors
        sums = e.xx / gain**2, e.xe / gain**2, e.ee / gain**2
        return ErrorSums(e.count, *sums, e.largest / gain, e.steps, e.clipped, e.flushed)


def carrier(format: Format) -> np.dtype[Any]:
    return np.dtype({32: np.uint32, 16: np.uint16}.get(format.bits, np.uint8))


def code_bytes(element: Format, columns: int) -> int:
    return (columns + 1) // 2 if element.bits == 4 else columns


def step_grid(format: Format, quantized: bool) -> tuple[int, int]:
    """The mantissa bits and least exponent of the grid on which `ErrorSums.steps` is counted, for a candidate.

    Any unquantized format counts as BF16, since other tools decode through it.
    """
    return (format.mantissa_bits, format.min_exponent) if quantized else (7, -17 if format == F16 else -100)
