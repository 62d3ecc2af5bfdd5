"""Reading and checking the header of a safetensors file.

The library's own reader neither gives offsets nor names the tensor at fault, and needs the whole file at hand, so
this one guards local and remote input alike. A header may list 300,000 tensors, so whole columns are checked with
`map`, and a Python loop looks for the culprit only once such a check has failed.
"""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import filterfalse
from operator import itemgetter, lt
from typing import Any, NamedTuple

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json, Pairs, broken_file, lfs_pointer_error, parse_json, unique_keys

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
LENGTH_BYTES = 8  # a file starts with its header's length, as a little-endian integer of this size
LFS_POINTER_START = b"version "  # what a Git LFS pointer has in place of that length
_SIZE_LIMIT = 1 << 63  # every axis and offset is below this

# Where a tensor's data begins and ends, its dtype and its shape. A plain tuple is the quickest record to make.
_Entry = tuple[int, int, str, tuple[int, ...]]


class Tensor(NamedTuple):
    """A tensor as a header describes it. The dtype has safetensors' spelling, such as `BF16`."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


class Tensors(NamedTuple):
    """Any number of tensors that have one dtype and one shape."""

    names: Sequence[str]
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return len(self.names) * Tensor("", self.dtype, self.shape).nbytes


@dataclass(frozen=True)
class Shard:
    """One safetensors file, as its header describes it."""

    file: str  # relative to the checkpoint's folder
    metadata: Mapping[str, str]
    tensors: Mapping[str, Tensor]  # in the order of their data
    size: int  # of the whole file, in bytes
    listed: Sequence[str]  # every tensor in the file, even one that another shard replaces
    starts: Sequence[int]  # where the data of each listed tensor starts, from the start of the file

    @cached_property
    def offsets(self) -> Mapping[str, int]:
        """Maps each tensor's name to where its data starts in the file."""
        return dict(zip(self.listed, self.starts, strict=True))


class _Columns(NamedTuple):
    """A header's entries, with one list for each field."""

    begins: list[int]
    ends: list[int]
    names: list[str]
    dtypes: list[str]
    shapes: list[tuple[int, ...]]


def read_header(file: str, label: str, size: int, read: Callable[[int, int], bytes]) -> Shard:
    """Reads and checks the header of a file of `size` bytes, which messages call `label`.

    `read(offset, count)` must return that range of the file.
    """
    return parse_header(file, label, size, header_text(label, size, read))


def header_text(label: str, size: int, read: Callable[[int, int], bytes]) -> bytes:
    """Returns the header's JSON, unparsed, once its length is known to fit the file and the limit."""
    start = read(0, min(size, LENGTH_BYTES))
    if start == LFS_POINTER_START:
        raise lfs_pointer_error(label)
    length = int.from_bytes(start, "little")
    if LENGTH_BYTES + length > size:
        raise broken_file(label, f"it is cut short or is not a safetensors file ({size:,} bytes, and no whole header)")
    if length > limits.HEADER_BYTES:
        raise InputError(f"{label}: its header has {length:,} bytes, past the limit of {limits.HEADER_BYTES:,}.")
    return read(LENGTH_BYTES, length)


def parse_header(file: str, label: str, size: int, text: bytes) -> Shard:
    """Parses a header's JSON, and checks that its tensors exactly fill the rest of a file of `size` bytes."""
    entries = _parse_entries(text, label)
    metadata = _pop_metadata(entries, label)
    _check_entries(entries, label)
    columns = _in_data_order(entries)
    data_start = LENGTH_BYTES + len(text)
    _check_offsets(columns, size - data_start, label)

    rows = zip(columns.names, columns.dtypes, columns.shapes, strict=True)
    make_tensor = partial(tuple.__new__, Tensor)  # unlike `Tensor(...)`, this runs no Python code
    tensors = dict(zip(columns.names, map(make_tensor, rows), strict=True))
    starts = array("q", [data_start + begin for begin in columns.begins])
    return Shard(file, metadata, tensors, size, listed=columns.names, starts=starts)


def _parse_entries(text: bytes, label: str) -> Json:
    try:
        entries = parse_json(text.decode(), label, _compact_object)
    except UnicodeDecodeError:
        raise broken_file(label, "its header is not UTF-8 text") from None
    if not isinstance(entries, dict):
        raise broken_file(label, "its header is not a JSON object")
    return entries


def _compact_object(pairs: Pairs) -> _Entry | Json:
    """Builds one JSON object for the parser: a tuple if it is a valid tensor entry, and otherwise a dict.

    Entries shrink as soon as they are parsed, since 100,000 dicts and their lists take 50 MB.
    """
    fields = dict(pairs)
    if len(fields) < len(pairs):
        unique_keys(pairs)  # raises if a repeated key has two values
    try:
        axes = fields["shape"]
        begin, end = fields["data_offsets"]
        (dtype, shape), bits = _interned(fields["dtype"], *axes)
    except (KeyError, TypeError, ValueError):
        return fields
    if type(axes) is not list or type(begin) is not int or type(end) is not int:
        return fields
    if begin < 0 or end >= _SIZE_LIMIT or bits != 8 * (end - begin):
        return fields
    return begin, end, dtype, shape


@lru_cache(maxsize=1024, typed=True)
def _interned(dtype: str, *shape: int) -> tuple[tuple[str, tuple[int, ...]], int]:
    """Returns one copy of a dtype and shape for all the tensors that have them, and the bits of such a tensor.

    The axes are separate arguments so that the cache tells 1 from 1.0 and True.
    """
    if len(shape) > limits.RANK or not all(map(_is_size, shape)) or _is_vast_and_empty(shape):
        raise ValueError
    return (dtype, shape), math.prod(shape) * DTYPE_BITS[dtype]


def _pop_metadata(entries: Json, label: str) -> dict[str, str]:
    """Takes the metadata out of a parsed header, which leaves only the tensors' entries."""
    metadata = entries.pop("__metadata__", None)
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(_is_text(key) and _is_text(value) for key, value in metadata.items()):
        raise broken_file(label, "its header's metadata holds something other than text")
    return metadata


def _check_entries(entries: Json, label: str) -> None:
    """Raises for the first tensor whose name is bad, or whose entry `_compact_object` did not accept."""
    entry_types = set(map(type, entries.values()))
    if entry_types <= {tuple} and _are_valid_names(entries):
        return
    for name, entry in entries.items():
        if len(name) > limits.NAME_LENGTH:
            raise InputError(f"{label}: the name {name[:60]}… is past the limit of {limits.NAME_LENGTH} characters.")
        if type(entry) is not tuple or not _is_text(name):
            raise _entry_error(name, entry, label)


def _entry_error(name: str, entry: Any, label: str) -> InputError:
    """Returns the error that says what is wrong with an invalid entry."""
    try:
        dtype = entry["dtype"]
        shape = entry["shape"]
        begin, end = entry["data_offsets"]
        is_well_formed = isinstance(shape, list) and all(map(_is_size, (begin, end, *shape)))
    except (KeyError, TypeError, ValueError):
        is_well_formed = False
    if not is_well_formed or not _is_text(name):
        return broken_file(label, f"the header's entry for {name} is malformed")
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        return broken_file(label, f"{name} has the unknown dtype {dtype!r}")
    if len(shape) > limits.RANK:
        return InputError(f"{label}: {name} has {len(shape)} axes, past the limit of {limits.RANK}.")
    if _is_vast_and_empty(shape):
        return InputError(f"{label}: {name} {shape} holds no values, and is past the limit of {limits.EMPTY_SIZE:,}.")
    return broken_file(label, f"{name} takes {end - begin:,} bytes, which does not fit {dtype} {shape}")


def _in_data_order(entries: Mapping[str, _Entry]) -> _Columns:
    """Returns the entries as columns, sorted by where their data lies."""

    def column(field: int) -> list[Any]:
        return list(map(itemgetter(field), entries.values()))

    columns = _Columns(begins=column(0), ends=column(1), names=list(entries), dtypes=column(2), shapes=column(3))
    if all(map(lt, columns.begins, columns.begins[1:])):  # nearly every writer lists them in this order
        return columns
    rows = sorted(zip(*columns, strict=True))
    return _Columns._make(list(values) for values in zip(*rows, strict=True))


def _check_offsets(columns: _Columns, data_size: int, label: str) -> None:
    """Raises unless the tensors lie end to end, and take exactly `data_size` bytes."""
    boundaries = [0, *columns.ends]
    if columns.begins != boundaries[:-1]:
        for name, begin, previous_end in zip(columns.names, columns.begins, boundaries, strict=False):
            if begin > previous_end:
                raise broken_file(label, f"{name} leaves a gap after the tensor before it")
            if begin < previous_end:
                raise broken_file(label, f"{name} overlaps the tensor before it")
    excess = data_size - boundaries[-1]
    if excess:
        comparison = "longer" if excess > 0 else "shorter"
        raise broken_file(label, f"it is {abs(excess):,} bytes {comparison} than its header says")


def _is_text(value: Any) -> bool:
    """Returns whether a value is a string that UTF-8 can hold. JSON can also spell half of a surrogate pair."""
    if not isinstance(value, str):
        return False
    return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)


def _are_valid_names(names: Collection[str]) -> bool:
    longest = max(map(len, names), default=0)
    non_ascii = filterfalse(str.isascii, names)
    return longest <= limits.NAME_LENGTH and all(map(_is_text, non_ascii))


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < _SIZE_LIMIT


def _is_vast_and_empty(shape: Sequence[int]) -> bool:
    """Returns whether a shape has an axis of zero, and other axes that are past the limit for such a tensor."""
    return 0 in shape and math.prod(axis for axis in shape if axis) > limits.EMPTY_SIZE
