"""What a backend takes and gives."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.schemes.formats import F16, Format
from qconvert.schemes.scaling import Scaling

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
class QuantizedTile:
    """A quantized matrix: value = (code − zero point) × (scale combined with the global scale), in FP32."""

    element: Format
    columns: int
    codes: Bytes  # C-contiguous. 4-bit codes go two to a byte, even column low; others take a byte each
    block: tuple[int, int]  # its width is a power of two from 16 up, or covers the row
    scales: FloatTile
    zeros: Bytes | None = None
    global_scale: float = 1.0
    global_divides: bool = False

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


class NonFiniteError(ArithmeticError):
    """A tile holds, or would come to hold, a NaN or an infinity. The caller knows its name, and finds the place."""


class Backend(ABC):
    """One worker thread's arithmetic. Tiles are never empty.

    A result may live in a reused buffer: it holds until the same method is called again.
    """

    tile_values = 1 << 21
    search_shrink = 1  # a search's tiles are this many times smaller

    def __init__(self) -> None:
        self._buffers: dict[str, Bytes] = {}

    def buffer(self, slot: str, size: int) -> Bytes:
        """`size` reusable bytes that this backend reads quickly."""
        held = self._buffers.get(slot)
        if held is None or held.size < size:
            held = self._buffers[slot] = self._allocate(size)
        return held[:size]

    def _allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    @abstractmethod
    def amax(self, tile: Tile) -> float:
        """The largest magnitude; not finite if any value is not."""

    @abstractmethod
    def encode(self, tile: Tile, scaling: Scaling, importance: Array | None = None) -> QuantizedTile:
        """Raises NonFiniteError. `importance` weighs each column in a search: FP32, at most 1."""

    @abstractmethod
    def decode(self, tile: Tile, format: Format) -> FloatTile:
        """Round once to BF16, F16 or F32. Raises NonFiniteError, also on overflow."""

    @abstractmethod
    def _compare(self, reference: Tile, candidate: Tile, gain: float) -> ErrorSums:
        """x and e are multiplied by `gain`, a power of two, before they enter the three sums."""

    def compare(self, reference: Tile, candidate: Tile) -> ErrorSums:
        errors = self._compare(reference, candidate, 1.0)
        if 1e-20 < errors.xx < math.inf and math.isfinite(errors.ee):
            return errors
        # Kernels sum in FP32, where the squares of very large or very small weights do not fit.
        sizes = self.amax(reference), self.amax(candidate)
        if not all(map(math.isfinite, sizes)):
            return ErrorSums(errors.count, ee=math.nan)
        gain = 2.0 ** -min(max(math.frexp(max(sizes))[1], -126), 126)
        e = self._compare(reference, candidate, gain)
        return ErrorSums(
            e.count, e.xx / gain**2, e.xe / gain**2, e.ee / gain**2, e.largest, e.steps, e.clipped, e.flushed
        )


def carrier(format: Format) -> np.dtype[Any]:
    return np.dtype({32: np.uint32, 16: np.uint16}.get(format.bits, np.uint8))


def code_bytes(element: Format, columns: int) -> int:
    return (columns + 1) // 2 if element.bits == 4 else columns


def step_grid(candidate: Tile) -> tuple[int, int]:
    """The mantissa bits and least exponent of the grid on which `ErrorSums.steps` is counted.

    Any dense format counts as BF16, since other tools decode through it.
    """
    if isinstance(candidate, QuantizedTile):
        return candidate.element.mantissa_bits, candidate.element.min_exponent
    return 7, -17 if candidate.format == F16 else -100
