"""The interface of a backend, and the tiles and statistics that it takes and gives."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qconvert.schemes.formats import BF16, F16, Format
from qconvert.schemes.scaling import Candidates, Scaling

if TYPE_CHECKING:
    from qconvert.backends.cpu.backend import CpuBackend

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

# Kernels sum squares in FP32. Values of a magnitude in this range need no scaling for that.
LEAST_SUMMABLE = 1e-8
GREATEST_SUMMABLE = 1e8
LEAST_RELIABLE_SUM = 1e-20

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
    """The scales of a quantized tile, and whatever else is stored for each block."""

    block: tuple[int, int]  # rows and columns. Its width is a power of two from 16 up, or covers the row
    values: FloatTile  # one a block, as they are stored
    zeros: Bytes | None = None  # the zero points, one a block
    global_scale: Array | None = None  # one FP32 number, always in the host's memory
    global_divides: bool = False  # `values` are divided by the global scale, and not multiplied by it
    biases: FloatTile | None = None  # like `values`. With them, the zero point is 0


@dataclass(slots=True)
class QuantizedTile:
    """A matrix of codes with their scales.

    In FP32, value = (code − zero point) × (scale combined with the global scale) + bias.
    """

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
    xx: float = 0.0  # Σ x²
    xe: float = 0.0  # Σ x × e
    ee: float = 0.0  # Σ e². If either side holds a NaN or an infinity it is not finite, and the rest means nothing
    largest: float = 0.0  # the worst |e|
    steps: float = 0.0  # the worst |e| in steps of the candidate's grid, x being first clamped into its range
    clipped: int = 0  # how many x lie more than half a step outside that range
    flushed: int = 0  # how many x are not zero and became zero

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
        """Whether the sums fit FP32, in which kernels add. The squares of very large or very small weights do not."""
        if not math.isfinite(self.xx + self.ee):
            return False
        return self.xx > LEAST_RELIABLE_SUM or not self.largest


@dataclass(slots=True)
class Tally:
    """What a backend's calls have found since its tally was last collected."""

    errors: ErrorSums = field(default_factory=ErrorSums)
    peak: float = 0.0  # the largest magnitude that was measured or decoded; infinite if any value was not finite
    digest: int = 0  # the sum of the digests that were taken, modulo 2^64
    flagged: bool = False  # a scan found something, which the caller is to look into

    def __add__(self, other: "Tally") -> "Tally":
        digest = (self.digest + other.digest) % 2**64
        flagged = self.flagged or other.flagged
        return Tally(self.errors + other.errors, max(self.peak, other.peak), digest, flagged)


class Backend(ABC):
    """One worker thread's arithmetic. Tiles are never empty.

    A call queues work, and tells nothing: what it finds goes to the tally, NaN and overflow included. The arithmetic
    takes and gives tiles in the backend's own memory. A result holds until the same method is called again.
    """

    tile_values = 1 << 21  # how many values a tile should have
    takes_biases = True  # it has kernels for affine schemes
    is_remote = False  # it computes on copies in another device's memory

    def __init__(self) -> None:
        self._buffers: dict[str, Bytes] = {}

    @cached_property
    def host(self) -> "CpuBackend":
        """The CPU backend that does the work on bytes that goes with reading and writing them."""
        from qconvert.backends.cpu.backend import CpuBackend

        return CpuBackend()

    @cached_property
    def untallied(self) -> "CpuBackend":
        """A further CPU backend, for values that are only on their way to a tile, and so must stay out of the tally."""
        return type(self.host)()

    def supporting(self, affine: bool) -> "Backend":
        """Returns this backend, or the CPU's if the work is in an affine scheme and this one has no kernels for it."""
        return self.host if affine and not self.takes_biases else self

    def buffer(self, name: str, size: int) -> Bytes:
        """Returns `size` bytes of the host's memory that this backend reads quickly. A name's memory is reused."""
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            buffer = self._allocate(size)
            self._buffers[name] = buffer
        return buffer[:size]

    def _allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def upload(self, tile: Tile) -> Tile:
        """Returns the tile in this backend's memory. Its arrays must not change until a `download` or `collect`."""
        return tile

    def download(self, tile: Tile) -> Tile:
        """Waits for the tile, and returns it in the host's memory."""
        return tile

    @abstractmethod
    def collect(self) -> Tally:
        """Waits for the tally and returns it, and starts a new one."""

    @abstractmethod
    def measure(self, tile: Tile) -> None:
        """Raises the tally's peak to the tile's largest magnitude."""

    @abstractmethod
    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        """Returns the scales that fit each block's extremes.

        A scheme that `shares_scale` needs `shared`, one FP32 number in the host's memory: its global scale, or else
        the magnitude that stands in for the tile's own. A scheme with zero points goes by the tile's own all the same.
        """

    @abstractmethod
    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        """Returns, for each block, the candidate near `scales` that leaves the least error.

        `importance` weighs the columns' errors. It is in FP32, at most 1, and in the host's memory.
        """

    @abstractmethod
    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        """Rounds to the nearest codes. With `compare`, the stored codes are decoded again and compared with `x`."""

    @abstractmethod
    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        """Rounds once to BF16, F16 or F32, and measures the values before that. `compare` is as in `encode`."""

    @abstractmethod
    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        """Adds to the tally's errors. x and e are multiplied by `gain`, a power of two, in all but `steps`."""

    def amax(self, tile: Tile) -> float:
        """Returns the tile's largest magnitude. It collects the tally to do so."""
        self.measure(tile)
        return self.collect().peak

    def errors(self, reference: Tile, candidate: Tile) -> ErrorSums:
        """Returns the candidate's errors, reliably at any magnitude. It collects the tally to do so."""
        amax = max(self.amax(reference), self.amax(candidate))
        if amax == math.inf:
            return ErrorSums(math.prod(reference.shape), ee=math.nan)
        gain = _gain_for(amax)
        self.compare(reference, candidate, gain)
        gained = self.collect().errors
        return replace(
            gained,
            xx=gained.xx / gain**2,
            xe=gained.xe / gain**2,
            ee=gained.ee / gain**2,
            largest=gained.largest / gain,
        )


def _gain_for(amax: float) -> float:
    """Returns a power of two that brings values of up to this magnitude to where FP32 can sum their squares."""
    if LEAST_SUMMABLE < amax < GREATEST_SUMMABLE:
        return 1.0
    _, exponent = math.frexp(amax)
    normal_exponent = min(max(exponent, -126), 126)
    return 2.0**-normal_exponent


def carrier(format: Format) -> np.dtype[Any]:
    """Returns the unsigned dtype in which a tile holds a format's bit patterns."""
    return np.dtype({32: np.uint32, 16: np.uint16}.get(format.bits, np.uint8))


def code_bytes(element: Format, columns: int) -> int:
    """Returns the bytes that one row of codes takes in a tile."""
    return (columns + 1) // 2 if element.bits == 4 else columns


def step_grid(format: Format, quantized: bool) -> tuple[int, int]:
    """Returns the mantissa bits and least exponent of the grid on which a candidate's `ErrorSums.steps` is counted.

    Any unquantized format counts as BF16, since other tools decode through it.
    """
    if quantized:
        return format.mantissa_bits, format.min_exponent
    if format == F16:
        return BF16.mantissa_bits, -17  # no step is then finer than 2^−24, that of FP16's subnormals
    return BF16.mantissa_bits, -100
