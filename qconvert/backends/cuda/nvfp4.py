"""A second way to choose BF16 values' NVFP4 scales and codes in one pass, to the same bytes.

With a scale for every 16 values, the general kernel is bound by arithmetic. Here a thread holds a whole block, works
out its scale once, and takes the values two to a word.
"""

import triton
import triton.language as tl

from qconvert.backends.cuda.elements import combine, e2m1_code, from_bits, narrow, quotient, scale_by_rule

MAGNITUDES = tl.constexpr(0x7FFF7FFF)
# The high half of a product with this has a word's two signs in bits 3 and 7, and nothing else in its low byte.
SIGNS_TO_NIBBLES = tl.constexpr((1 << 20) + (1 << 8))


@triton.jit
def _peak(words: tl.tensor) -> tl.tensor:
    return tl.maximum((words & MAGNITUDES) << 16, words & 0x7FFF0000)


@triton.jit
def _pairs(words: tl.tensor, step: tl.tensor) -> tl.tensor:
    even = e2m1_code(quotient(from_bits((words & MAGNITUDES) << 16), step))
    odd = e2m1_code(quotient(from_bits(words & 0x7FFF0000), step))
    signs = tl.umulhi((words & ~MAGNITUDES).to(tl.uint32), tl.full(words.shape, SIGNS_TO_NIBBLES, tl.uint32))
    return (signs + (odd * 16 + even)).to(tl.uint8)


@triton.jit(do_not_specialize=["blocks"])
def encode(
    source: tl.tensor,
    target: tl.tuple,
    blocks: tl.tensor,
    kind: tl.constexpr,
    rule: tl.constexpr,
    N: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """A program takes `N` blocks a turn, whichever rows they are in."""
    SCALE: tl.constexpr = kind.scale_format
    global_scale = tl.cast(target.global_scale, tl.float32)
    for turn in range(TURNS):
        block = (tl.program_id(0).to(tl.int64) * TURNS + turn) * N + tl.arange(0, N)
        inside = block < blocks
        # Two loads of four words, since Triton would share one load of eight between two threads.
        at = source + block[:, None] * 8 + tl.arange(0, 4)
        first, second = tl.load(at, inside[:, None], 0), tl.load(at + 4, inside[:, None], 0)
        extent = tl.max(tl.maximum(_peak(first), _peak(second)), 1)
        scale = scale_by_rule(from_bits(extent), global_scale, kind, rule)
        step = combine(scale, global_scale, kind.divides, True)[:, None]
        codes = tl.reshape(tl.permute(tl.join(_pairs(first, step), _pairs(second, step)), 0, 2, 1), (N, 8))
        tl.store(target.data + block[:, None] * 8 + tl.arange(0, 8), codes, inside[:, None])
        tl.store(target.scales + tl.max_contiguous(block, 1), narrow(scale, SCALE), inside)
