"""What each kernel is called with.

A kernel takes two addresses: that of its arguments, and that of a tally, to which it adds what it finds. The arguments
are one of the records here, laid out as a 64-bit word for each field, and several for a field that is a record itself.
A field that is annotated `float` is an FP64 number, and any other is an integer.

A kernel moves sixteen values at a time, so it may touch up to 64 bytes past the end of a buffer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Kernel = Callable[[int, int], None]
Address = Any  # the caller gives an array or None, and the kernel sees the array's address or 0
Varying = Any  # an integer, or while a program is recorded, the `Slot` that will hold it

WORD_BYTES = 8
DIGEST_PAGE_BYTES = 4096  # a digest has a 32-bit key for each word of a page


class Operand(NamedTuple):
    """Where a tile's values and scales lie."""

    data: Address
    row_bytes: int
    steps: Address = None  # the scales in FP32, with the global scale folded in
    zeros: Address = None  # the zero points in bytes, or the biases in FP32
    block_rows: int = 1
    column_shift: int = 0  # shifting a column right by this gives its block's place in the row
    blocks_across: int = 0


class BlockMaximaArguments(NamedTuple):
    tile: Operand
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    out: Address  # 32 bits a block. With none, the maxima raise the tally's peak


class ChooseScalesArguments(NamedTuple):
    highs: Address  # each block's largest magnitude, or in an asymmetric scheme its greatest value, in FP32
    depths: Address  # in an asymmetric scheme, how far below zero each block reaches, in FP32
    blocks: int
    scales_out: Address
    zeros_out: Address  # zero points or biases
    shared_amax: Address  # if given, one FP32 number that stands for every block's largest magnitude
    global_scale: Address  # one FP32 number
    global_divides: bool
    # The next four are those of `Scaling`.
    power_carry: int
    boost: float
    divisor: float
    floor: float
    top_code: int  # of the elements' format


class WidenScalesArguments(NamedTuple):
    scales: Address
    blocks: int
    out: Address
    global_scale: Address  # one FP32 number
    global_divides: bool


class ScanScalesArguments(NamedTuple):
    scales: Address
    blocks: int


class TranscodeArguments(NamedTuple):
    source: Operand
    target: Operand
    rows: int
    columns: int
    gain: float


class WeightedSquaresArguments(NamedTuple):
    tile: Operand
    rows: int
    columns: int
    weights: Address  # FP32, one a column
    out: Address  # sixteen FP32 sums a row


class SearchArguments(NamedTuple):
    """The arguments of `search_scales`, which passes them on to `gather_blocks`."""

    tile: Operand
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    importance: Address  # if given, FP32, one a column
    scratch: Address  # room for the values of sixteen blocks, for their weights, and for three vectors a candidate
    group_bytes: int  # what the values of sixteen blocks take there
    cost_gain: float
    first_block: int  # where `gather_blocks` starts. `search_scales` sets it before each call
    gather_kernel: int  # the address of `gather_blocks`
    blocks: int
    scales: Address
    zeros: Address  # zero points or biases, if the scheme has them
    global_scale: Address  # one FP32 number
    global_divides: bool
    scales_out: Address
    biases_out: Address
    period: int  # after so many blocks, a group of sixteen lies over the same columns again


class MultiplyArguments(NamedTuple):
    left: Address
    panels: Address  # the right matrix, as `in_panels` lays it out
    out: Address
    rows: int
    rank: int  # the columns of the left matrix
    out_row_bytes: int


class TransferArguments(NamedTuple):
    descriptor: Varying
    tensor_offset: Varying  # in the file
    offset: int  # in the tensor
    buffer: Address
    size: int


class FlipSignsArguments(NamedTuple):
    source: Address
    size: int
    out: Address


class CompareBytesArguments(NamedTuple):
    first: Address
    second: Address
    size: int


class DigestArguments(NamedTuple):
    data: Address
    size: int
    position: int  # of the first byte, in its tensor
    keys: Address
    times: int  # how many times the digest is added to the tally's
    flips_signs: bool


class DigestFilesArguments(NamedTuple):
    pieces: Address  # a table of `FilePiece`
    piece_count: int
    keys: Address
    buffer: Address
    buffer_bytes: int


class FilePiece(NamedTuple):
    """A range of a tensor's bytes."""

    descriptor: int
    tensor_offset: int  # in the file
    start: int
    stop: int  # `digest_files` replaces it with the digest


class ReplayArguments(NamedTuple):
    runs: Address  # for each run a `RunHeader`, and then the values of its slots
    run_count: int
    scratch: Address  # room for the words of the longest program


class RunHeader(NamedTuple):
    """A program, and how many tiles to repeat it for."""

    slot_count: int
    program: Address  # a table of `ProgramWord`
    program_words: int
    tiles: int


class ProgramWord(NamedTuple):
    """One word of a program, which comes to: value + the tile's number × stride + what the slot holds."""

    value: int
    stride: int
    slot: int  # slot 0 always holds 0


class CallHeader(NamedTuple):
    """The words that come before the arguments of each call in a program."""

    kernel: int  # its address
    argument_words: int


class TallyOffsets(NamedTuple):
    """Where each 64-bit word of a tally lies, in bytes. `ErrorSums` and `Tally` say what most of them mean.

    The sums xx, xe and ee are FP64. `largest`, `steps` and `peak` are the bit patterns of FP32 numbers.
    """

    values: int = 0  # how many were compared
    xx: int = 8
    xe: int = 16
    ee: int = 24
    largest: int = 32
    steps: int = 40
    clipped: int = 48
    flushed: int = 56
    peak: int = 64
    digest: int = 72
    flagged: int = 80
    failed: int = 88  # a read or a write fell short


TALLY = TallyOffsets()
TALLY_BYTES = len(TALLY) * WORD_BYTES


def is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def record_bytes(annotation: Any) -> int:
    """Returns the size of a record of this class, or of a field with this annotation."""
    if not is_record(annotation):
        return WORD_BYTES
    return sum(record_bytes(field) for field in annotation.__annotations__.values())


def field_offsets(record: Any) -> dict[str, int]:
    """Returns where each field of a record of this class begins, in bytes."""
    offsets = {}
    offset = 0
    for name, annotation in record.__annotations__.items():
        offsets[name] = offset
        offset += record_bytes(annotation)
    return offsets
