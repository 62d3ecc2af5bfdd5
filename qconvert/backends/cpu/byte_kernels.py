"""Kernels that move, digest and compare bytes, and the one that runs programs of kernels.

`arguments.py` says how a kernel is called.
"""

import numpy as np
from numba import types

from qconvert.backends.cpu import memory, reductions
from qconvert.backends.cpu.arguments import (
    DIGEST_PAGE_BYTES,
    TALLY,
    TALLY_BYTES,
    WORD_BYTES,
    CallHeader,
    CompareBytesArguments,
    DigestArguments,
    DigestFilesArguments,
    FilePiece,
    FlipSignsArguments,
    Kernel,
    ProgramWord,
    ReplayArguments,
    RunHeader,
    TransferArguments,
    field_offsets,
    record_bytes,
)
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import VECTOR_BYTES

SIGN_OF_EACH_BYTE = -0x7F7F7F80  # 0x80808080, as a signed 32-bit integer
# The C signature of pread and pwrite, which take a descriptor, a buffer, a size and a position.
TRANSFER_SIGNATURE = types.int64(types.int32, types.int64, types.int64, types.int64)


def transfer(function: str) -> Kernel:
    """Calls `pread` or `pwrite`. Anything short of success is left for Python to try again, and to explain."""
    read_arguments = memory.record_reader(TransferArguments)
    move = types.ExternalFunction(function, TRANSFER_SIGNATURE)

    def kernel(arguments: int, tally: int) -> None:
        descriptor, tensor_offset, offset, buffer, size = read_arguments(arguments)
        if move(descriptor, buffer, size, tensor_offset + offset) != size:
            memory.store(tally + TALLY.failed, np.int64(1))

    return kernel


def flip_signs() -> Kernel:
    """Copies bytes with their top bits flipped. It touches nothing past their end."""
    read_arguments = memory.record_reader(FlipSignsArguments)

    def kernel(arguments: int, tally: int) -> None:
        source, size, out = read_arguments(arguments)
        end_of_vectors = size - size % VECTOR_BYTES
        for offset in range(0, end_of_vectors, VECTOR_BYTES):
            memory.store(out + offset, memory.load_ints(source + offset) ^ SIGN_OF_EACH_BYTE)
        for offset in range(end_of_vectors, size):
            memory.store(out + offset, np.uint8(memory.byte_at(source + offset) ^ 0x80))

    return kernel


def compare_bytes() -> Kernel:
    """Flags the tally if two buffers differ."""
    read_arguments = memory.record_reader(CompareBytesArguments)
    memcmp = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))

    def kernel(arguments: int, tally: int) -> None:
        first, second, size = read_arguments(arguments)
        if memcmp(first, second, size):
            memory.store(tally + TALLY.flagged, np.int64(1))

    return kernel


@inlined
def _page_key(page: int) -> int:
    """Returns a well-mixed odd number for a page's number. The mixing is the finalizer of SplitMix64."""
    x = np.uint64(page) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31))) | 1  # type: ignore[return-value]


@inlined
def _digest(data: int, size: int, start: int, keys: int, flip: int) -> int:
    """Returns the digest of bytes that lie at `start` in their tensor, each 32-bit word being first xored with `flip`.

    It adds each word, times an odd key for its place in its page and another for the page, modulo 2^64.
    That is a multilinear hash: any change within a word changes it, and pieces add up however they are cut.
    """
    position = start
    stop = start + size
    total = 0
    while position < stop:
        page = position // DIGEST_PAGE_BYTES
        next_page_start = (position | (DIGEST_PAGE_BYTES - 1)) + 1
        end = min(stop, next_page_start)
        vector_sums = reductions.zero_wide_sums()
        byte_sum = 0
        while position < end:
            place_in_word = position & 3
            if place_in_word or position + VECTOR_BYTES > end:
                # Bytes before a whole word, or after the last whole vector, are added one at a time.
                word_in_page = position & (DIGEST_PAGE_BYTES - 4)
                key = memory.int32_at(keys + word_in_page) & 0xFFFFFFFF
                byte = np.int64(memory.byte_at(data + position - start) ^ (flip & 0xFF))
                byte_sum += (byte << 8 * place_in_word) * key
                position += 1
                continue
            while position + VECTOR_BYTES <= end:
                words = memory.load_ints(data + position - start) ^ flip
                word_keys = memory.load_ints(keys + (position & (DIGEST_PAGE_BYTES - 1)))
                vector_sums = reductions.add_wide_products(vector_sums, words, word_keys)
                position += VECTOR_BYTES
        total += (byte_sum + reductions.wide_total(vector_sums)) * _page_key(page)
    return total


def digest() -> Kernel:
    """Adds the digest of a buffer to the tally's."""
    read_arguments = memory.record_reader(DigestArguments)

    def kernel(arguments: int, tally: int) -> None:
        data, size, position, keys, times, flips_signs = read_arguments(arguments)
        total = _digest(data, size, position, keys, SIGN_OF_EACH_BYTE * flips_signs)
        memory.store(tally + TALLY.digest, memory.int64_at(tally + TALLY.digest) + total * times)

    return kernel


def digest_files() -> Kernel:
    """Reads each piece from its file, and stores its digest in place of its stop. A short read flags the tally."""
    read_arguments = memory.record_reader(DigestFilesArguments)
    read_piece = memory.record_reader(FilePiece)
    piece_bytes = record_bytes(FilePiece)
    digest_offset = field_offsets(FilePiece)["stop"]
    pread = types.ExternalFunction("pread", TRANSFER_SIGNATURE)

    def kernel(arguments: int, tally: int) -> None:
        pieces, piece_count, keys, buffer, buffer_bytes = read_arguments(arguments)
        for address in range(pieces, pieces + piece_bytes * piece_count, piece_bytes):
            piece = read_piece(address)
            position = piece.start
            total = 0
            while position < piece.stop:
                size = min(buffer_bytes, piece.stop - position)
                if pread(piece.descriptor, buffer, size, piece.tensor_offset + position) != size:
                    memory.store(tally + TALLY.flagged, np.int64(1))
                    return
                total += _digest(buffer, size, position, keys, 0)
                position += size
            memory.store(address + digest_offset, np.int64(total))

    return kernel


def replay() -> Kernel:
    """Runs each program of a table on each of its tiles, and stops at a failed read or write. See `program.py`.

    In place of one tally, the kernel is given a row of them, one for each run.
    """
    read_arguments = memory.record_reader(ReplayArguments)
    read_run = memory.record_reader(RunHeader)
    read_word = memory.record_reader(ProgramWord)
    read_call = memory.record_reader(CallHeader)
    run_header_bytes = record_bytes(RunHeader)
    program_word_bytes = record_bytes(ProgramWord)
    call_header_bytes = record_bytes(CallHeader)

    def kernel(arguments: int, tallies: int) -> None:
        run_address, run_count, scratch = read_arguments(arguments)
        for tally in range(tallies, tallies + run_count * TALLY_BYTES, TALLY_BYTES):
            run = read_run(run_address)
            slots = run_address + run_header_bytes
            for tile in range(run.tiles):
                # Work out the program's words for this tile, and then make the calls that they spell.
                for index in range(run.program_words):
                    word = read_word(run.program + program_word_bytes * index)
                    slot_value = memory.int64_at(slots + WORD_BYTES * word.slot)
                    memory.store(scratch + WORD_BYTES * index, word.value + tile * word.stride + slot_value)
                call_address = scratch
                while call_address < scratch + WORD_BYTES * run.program_words:
                    call = read_call(call_address)
                    memory.call_kernel(call.kernel, call_address + call_header_bytes, tally)
                    if memory.int64_at(tally + TALLY.failed):
                        return
                    call_address += call_header_bytes + WORD_BYTES * call.argument_words
            run_address = slots + WORD_BYTES * run.slot_count

    return kernel
