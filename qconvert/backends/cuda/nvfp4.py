"""A second way to choose BF16 values' NVFP4 scales and codes in one pass, to the same bytes.

With a scale for every 16 values, the general kernel is bound by arithmetic. Here a thread holds a whole block, works
out its scale once, and takes the values two to a 32-bit word, with the even column in the low half.
"""

import triton
import triton.language as tl

from qconvert.backends.cuda.elements import combine, e2m1_code, from_bits, narrow, quotient, scale_by_rule

BOTH_MAGNITUDES = tl.constexpr(0x7FFF7FFF)
HIGH_MAGNITUDE = tl.constexpr(0x7FFF0000)
# The high half of a product with this has a word's two signs in bits 3 and 7, and nothing else in its low byte.
SIGNS_TO_NIBBLES = tl.constexpr((1 << 20) + (1 << 8))
PAIRS_PER_BLOCK = tl.constexpr(8)  # a pair of values is a word of the source, and a byte of the codes


@triton.jit
def _even_magnitude(words: tl.tensor) -> tl.tensor:
    """Returns the magnitude of each word's first value, as FP32 bits."""
    return (words & BOTH_MAGNITUDES) << 16


@triton.jit
def _odd_magnitude(words: tl.tensor) -> tl.tensor:
    """Returns the magnitude of each word's second value, as FP32 bits."""
    return words & HIGH_MAGNITUDE


@triton.jit
def _greater_magnitude(words: tl.tensor) -> tl.tensor:
    return tl.maximum(_even_magnitude(words), _odd_magnitude(words))


@triton.jit
def _code_pairs(words: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns, for each word, the byte that holds its two values' codes."""
    even = e2m1_code(quotient(from_bits(_even_magnitude(words)), step))
    odd = e2m1_code(quotient(from_bits(_odd_magnitude(words)), step))
    signs = (words & ~BOTH_MAGNITUDES).to(tl.uint32)
    nibble_signs = tl.umulhi(signs, tl.full(words.shape, SIGNS_TO_NIBBLES, tl.uint32))
    return (nibble_signs + (odd * 16 + even)).to(tl.uint8)


@triton.jit(do_not_specialize=["blocks"])
def encode(
    source: tl.tensor,
    target: tl.tuple,
    blocks: tl.tensor,
    target_type: tl.constexpr,
    scaling: tl.constexpr,
    BLOCKS_PER_TURN: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """Stores the scales and codes of a tile of whole blocks. A program takes its blocks whichever rows they are in."""
    SCALE_FORMAT: tl.constexpr = target_type.scale_format
    global_scale = tl.cast(target.global_scale, tl.float32)
    for turn in range(TURNS):
        first_block = (tl.program_id(0).to(tl.int64) * TURNS + turn) * BLOCKS_PER_TURN
        block = first_block + tl.arange(0, BLOCKS_PER_TURN)
        inside = block < blocks
        # Two loads of four words, since Triton would share one load of eight between two threads.
        pointers = source + block[:, None] * PAIRS_PER_BLOCK + tl.arange(0, 4)
        first_half = tl.load(pointers, inside[:, None], 0)
        second_half = tl.load(pointers + 4, inside[:, None], 0)
        extent = tl.max(tl.maximum(_greater_magnitude(first_half), _greater_magnitude(second_half)), 1)
        scale = scale_by_rule(from_bits(extent), global_scale, target_type, scaling)
        step = combine(scale, global_scale, target_type.global_divides, True)[:, None]
        halves = tl.join(_code_pairs(first_half, step), _code_pairs(second_half, step))
        codes = tl.reshape(tl.permute(halves, 0, 2, 1), (BLOCKS_PER_TURN, PAIRS_PER_BLOCK))
        tl.store(target.data + block[:, None] * PAIRS_PER_BLOCK + tl.arange(0, PAIRS_PER_BLOCK), codes, inside[:, None])
        tl.store(target.scales + tl.max_contiguous(block, 1), narrow(scale, SCALE_FORMAT), inside)
