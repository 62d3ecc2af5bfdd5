"""Kernels that move, digest and compare bytes, and the one that runs a program of kernels. See `kernels.py`."""

import numpy as np
from numba import types

from qconvert.backends.cpu import operands as o
from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.kernels import VECTOR, Kernel

PAGE = 4096  # bytes that the digest's keys cover
SIGNS = -0x7F7F7F80  # 0x80 in each byte
TRANSFER = types.int64(types.int32, types.int64, types.int64, types.int64)


def transfer(function: str) -> Kernel:
    """`pread` or `pwrite`. Anything short of success is left for Python to try again, and to explain."""
    move = types.ExternalFunction(function, TRANSFER)

    def kernel(a: int, tally: int) -> None:
        descriptor, position, buffer, size = v.word(a), v.word(a + 8) + v.word(a + 16), v.word(a + 24), v.word(a + 32)
        if move(descriptor, buffer, size, position) != size:
            v.store(tally + o.FAILED, np.int64(1))

    return kernel


def flip_signs() -> Kernel:
    def kernel(a: int, tally: int) -> None:
        source, size, target = v.word(a), v.word(a + 8), v.word(a + 16)
        for at in range(0, size - size % VECTOR, VECTOR):
            v.store(target + at, v.load32(source + at) ^ SIGNS)
        for at in range(size - size % VECTOR, size):
            v.store(target + at, np.uint8(v.byte(source + at) ^ 0x80))

    return kernel


def compare_bytes() -> Kernel:
    memcmp = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))

    def kernel(a: int, tally: int) -> None:
        if memcmp(v.word(a), v.word(a + 8), v.word(a + 16)):
            v.store(tally + o.FLAGGED, np.int64(1))

    return kernel


@v.inlined
def _odd_key(number: int) -> int:
    """The finalizer of SplitMix64."""
    x = np.uint64(number) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31))) | 1  # type: ignore[return-value]


@v.inlined
def _digest(data: int, size: int, start: int, keys: int, flip: int) -> int:
    """Adds each 32-bit word, times an odd key for its place in its page and another for the page, modulo 2^64.

    That is a multilinear hash: any change within a word changes it, and pieces add up however they are cut.
    """
    at, stop, total = start, start + size, 0
    while at < stop:
        page, end, sums, rest = at // PAGE, min(stop, (at | (PAGE - 1)) + 1), v.no_longs(), 0
        while at < end:
            if at & 3 or at + VECTOR > end:
                key = v.int32(keys + (at & (PAGE - 4))) & 0xFFFFFFFF
                rest += (np.int64(v.byte(data + at - start) ^ (flip & 0xFF)) << 8 * (at & 3)) * key
                at += 1
                continue
            while at + VECTOR <= end:
                words = v.load32(data + at - start) ^ flip
                sums = v.add_wide_products(sums, words, v.load32(keys + (at & (PAGE - 1))))
                at += VECTOR
        total += (rest + v.total_of_longs(sums)) * _odd_key(page)
    return total


def digest() -> Kernel:
    def kernel(a: int, tally: int) -> None:
        total = _digest(v.word(a), v.word(a + 8), v.word(a + 16), v.word(a + 24), SIGNS * v.word(a + 40))
        v.store(tally + o.DIGEST, v.word(tally + o.DIGEST) + total * v.word(a + 32))

    return kernel


def digest_files() -> Kernel:
    """A row is a descriptor, a tensor's offset, and a start and a stop within it. The digest replaces the stop."""
    read = types.ExternalFunction("pread", TRANSFER)

    def kernel(a: int, tally: int) -> None:
        rows, keys, buffer, room = v.word(a), v.word(a + 16), v.word(a + 24), v.word(a + 32)
        for row in range(rows, rows + 32 * v.word(a + 8), 32):
            at, stop, total = v.word(row + 16), v.word(row + 24), 0
            while at < stop:
                size = min(room, stop - at)
                if read(v.word(row), buffer, size, v.word(row + 8) + at) != size:
                    v.store(tally + o.FLAGGED, np.int64(1))
                    return
                total += _digest(buffer, size, at, keys, 0)
                at += size
            v.store(row + 24, np.int64(total))

    return kernel


def replay() -> Kernel:
    """Runs a table, as `program.py` lays it out. Each row has a tally of its own."""

    def kernel(a: int, tallies: int) -> None:
        row, rows, words = v.word(a), v.word(a + 8), v.word(a + 16)
        for tally in range(tallies, tallies + rows * o.TALLY_BYTES, o.TALLY_BYTES):
            program, length, tiles, slots = v.word(row + 8), v.word(row + 16), v.word(row + 24), row + 32
            for tile in range(tiles):
                for index in range(length):
                    at = program + 24 * index
                    v.store(words + 8 * index, v.word(at) + tile * v.word(at + 8) + v.word(slots + 8 * v.word(at + 16)))
                call = words
                while call < words + 8 * length:
                    v.call(v.word(call), call + 16, tally)
                    if v.word(tally + o.FAILED):
                        return
                    call += 16 + 8 * v.word(call + 8)
            row += 8 * v.word(row)

    return kernel
