"""Packing fields of up to eight bits into bytes, and unpacking them to one a byte.

Every array here is 2-D, and each of its lines is packed by itself.
"""

import numpy as np

from qconvert.backends.base import Bytes
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.weights.packing import Packing, Part


def unpack_fields(raw: Bytes, part: Part, bits: int) -> Bytes:
    """Returns each line's fields in order, one a byte, in the offset binary that tiles hold."""
    packing = part.packing
    offset = _field_offset(packing, bits)
    if bits == 8:
        fields = raw
    elif packing.spread:
        fields = raw
        if raw.size and (raw + np.uint8(offset)).max() >> bits:
            raise BrokenCheckpointError(_too_wide(part, bits))
    elif bits == 4:
        fields = split_nibbles(raw)
    else:
        fields = _unpack_any_width(raw, bits, packing.whole_fields)
    if packing.order:
        runs = fields.reshape(len(raw), -1, len(packing.order))
        fields = runs[..., packing.order].reshape(len(raw), -1)
    if offset:
        fields = (fields + np.uint8(offset)) & _mask(bits)
    return fields


def pack_fields(fields: Bytes, packing: Packing, bits: int) -> Bytes:
    """Returns each line's stored bytes. This is the inverse of `unpack_fields`."""
    if offset := _field_offset(packing, bits):
        fields = fields - np.uint8(offset)
    if packing.order:
        runs = _padded(fields, len(packing.order)).reshape(len(fields), -1, len(packing.order))
        fields = runs[..., np.argsort(packing.order)].reshape(len(fields), -1)
    if bits == 8 or packing.spread:
        return fields
    fields = fields & _mask(bits)
    if bits == 4:
        return join_nibbles(fields)
    return _pack_any_width(fields, bits, packing.whole_fields)


def split_nibbles(pairs: Bytes) -> Bytes:
    """Turns each byte into two: its low nibble, and then its high one."""
    wide = pairs.astype(np.uint16, order="C")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def join_nibbles(fields: Bytes) -> Bytes:
    """Turns each two 4-bit fields into one byte, with the first in its low nibble."""
    wide = _padded(fields, 2).view(np.uint16)
    return (wide | wide >> 4).astype(np.uint8)


def _too_wide(part: Part, bits: int) -> Finding:
    return Finding(
        FindingCode.MISFIT_PART,
        part.tensor.name,
        problem=f"it holds values that do not fit the {bits} bits that its config gives them",
        effect="The weight is decoded wrongly",
        mend="Correct the config, or convert the model again",
    )


def _field_offset(packing: Packing, bits: int) -> int:
    """Returns what is added to a stored field, modulo its range, to give the field that a tile holds."""
    if packing.signed:
        return packing.offset + (1 << (bits - 1))
    return packing.offset


def _mask(bits: int) -> np.uint8:
    return np.uint8((1 << bits) - 1)


def _padded(lines: Bytes, multiple: int) -> Bytes:
    """Returns the lines, C-contiguous, with zeros added to make their length a multiple of `multiple`."""
    if spare := -lines.shape[1] % multiple:
        lines = np.pad(lines, ((0, 0), (0, spare)))
    return np.ascontiguousarray(lines)


def _run_size(bits: int, whole_fields: bool) -> tuple[int, int]:
    """Returns the number of bytes and the number of fields in a run, which starts and ends on a byte.

    With `whole_fields` a run is one 32-bit word. Otherwise eight fields fill `bits` bytes exactly.
    """
    if whole_fields:
        return 4, 32 // bits
    return bits, 8


def _unpack_any_width(raw: Bytes, bits: int, whole_fields: bool) -> Bytes:
    """Widens each run of fields to one 64-bit word, and shifts its fields apart."""
    run_bytes, run_fields = _run_size(bits, whole_fields)
    runs = _padded(raw, run_bytes).reshape(len(raw), -1, run_bytes)
    widened = np.zeros((*runs.shape[:2], 8), np.uint8)
    widened[..., :run_bytes] = runs
    words = widened.view(np.uint64)[..., 0]
    fields = np.empty((*runs.shape[:2], run_fields), np.uint8)
    for place in range(run_fields):
        fields[..., place] = words >> np.uint64(place * bits)
    return fields.reshape(len(raw), -1) & _mask(bits)


def _pack_any_width(fields: Bytes, bits: int, whole_fields: bool) -> Bytes:
    """Shifts each run of fields into one 64-bit word, and keeps the bytes that they fill."""
    run_bytes, run_fields = _run_size(bits, whole_fields)
    runs = _padded(fields, run_fields).reshape(len(fields), -1, run_fields)
    words = np.zeros((*runs.shape[:2], 1), np.uint64)
    for place in range(run_fields):
        words[..., 0] |= runs[..., place].astype(np.uint64) << np.uint64(place * bits)
    return words.view(np.uint8)[..., :run_bytes].reshape(len(fields), -1)
