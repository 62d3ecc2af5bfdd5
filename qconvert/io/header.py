"""The safetensors header, read and written.

The library's own reader neither gives offsets nor names the tensor at fault, and needs the whole file at hand, so
this one guards local and remote input alike. The library checks every file that we write.
"""

import json
import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, filterfalse, repeat
from json.encoder import encode_basestring
from operator import itemgetter, lt
from typing import Any, NamedTuple

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json, Pairs, broken_file, parse_json, unique_keys

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
_MOST = 1 << 63
Entry = tuple[int, int, str, tuple[int, ...]]  # where a tensor's data begins and ends, its dtype and its shape


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


class Tensors(NamedTuple):
    """Any number of one dtype and shape."""

    names: Sequence[str]
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return len(self.names) * Tensor("", self.dtype, self.shape).nbytes


@dataclass(frozen=True)
class Shard:
    file: str  # relative to the checkpoint's folder
    metadata: Mapping[str, str]
    tensors: Mapping[str, Tensor]  # in the order of their data
    size: int
    listed: Sequence[str]  # every tensor in the file, even one that another shard replaces
    starts: Sequence[int]  # of each one's data, from the start of the file

    @cached_property
    def offsets(self) -> Mapping[str, int]:
        return dict(zip(self.listed, self.starts, strict=True))


def read_header(file: str, label: str, size: int, read: Callable[[int, int], bytes]) -> Shard:
    """`read(offset, count)` gives bytes of the file, which has `size` in all."""
    return parse_header(file, label, size, header_text(label, size, read))


def header_text(label: str, size: int, read: Callable[[int, int], bytes]) -> bytes:
    start = read(0, min(size, 8))
    if start == b"version ":
        raise broken_file(label, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
    length = int.from_bytes(start, "little")
    if size < 8 or 8 + length > size:
        raise broken_file(label, f"it is cut short or is not a safetensors file ({size:,} bytes, and no whole header)")
    if length > limits.HEADER_BYTES:
        raise InputError(f"{label}: its header has {length:,} bytes, past the limit of {limits.HEADER_BYTES:,}.")
    return read(8, length)


def parse_header(file: str, label: str, size: int, text: bytes) -> Shard:
    length = len(text)
    try:
        entries = parse_json(text.decode(), label, _object)
    except UnicodeDecodeError:
        raise broken_file(label, "its header is not UTF-8 text") from None
    if not isinstance(entries, dict):
        raise broken_file(label, "its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(_is_text(key) and _is_text(said) for key, said in metadata.items()):
        raise broken_file(label, "its header's metadata holds something other than text")
    if {*map(type, entries.values())} - {tuple} or not _are_names(entries):
        for name, entry in entries.items():
            _refuse(name, entry, label)
    begins, ends, names, dtypes, shapes = _in_order(entries)
    positions = [0, *ends]
    for begin, position, name in zip(begins, positions, names, strict=False) if begins != positions[:-1] else ():
        if begin != position:
            problem = f"{name} {'leaves a gap after' if begin > position else 'overlaps'} the tensor before it"
            raise broken_file(label, problem)
    excess = size - (8 + length + positions[-1])
    if excess:
        raise broken_file(
            label, f"it is {abs(excess):,} bytes {'longer' if excess > 0 else 'shorter'} than its header says"
        )
    tensors = dict(
        zip(names, map(partial(tuple.__new__, Tensor), zip(names, dtypes, shapes, strict=True)), strict=True)
    )
    return Shard(file, metadata, tensors, size, names, array("q", map((8 + length).__add__, begins)))


def _in_order(entries: Mapping[str, Entry]) -> list[list[Any]]:
    """Begins, ends, names, dtypes and shapes, in the order of the data."""
    begins, ends, dtypes, shapes = (list(map(itemgetter(field), entries.values())) for field in range(4))
    columns = [begins, ends, list(entries), dtypes, shapes]
    if all(map(lt, begins, begins[1:])):  # as nearly every writer lists them
        return columns
    return list(map(list, zip(*sorted(zip(*columns, strict=True)), strict=True)))


def _is_text(value: Any) -> bool:
    """JSON can spell half a surrogate pair, which UTF-8 cannot."""
    return isinstance(value, str) and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value))


def _are_names(names: Collection[str]) -> bool:
    return max(map(len, names), default=0) <= limits.NAME_LENGTH and all(map(_is_text, filterfalse(str.isascii, names)))


def _object(pairs: Pairs) -> Entry | Json:
    """A sound entry becomes a tuple as soon as it is parsed, since 100,000 dicts and their lists take 50 MB."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        unique_keys(pairs)
    try:
        listed, (begin, end) = fields["shape"], fields["data_offsets"]
        dtype, shape, bits = _described(fields["dtype"], *listed)
    except (KeyError, TypeError, ValueError):
        return fields
    sound = type(listed) is list and type(begin) is type(end) is int and begin >= 0 and end < _MOST
    return (begin, end, dtype, shape) if sound and bits == 8 * (end - begin) else fields


@lru_cache(maxsize=1024, typed=True)
def _described(dtype: str, *shape: int) -> tuple[str, tuple[int, ...], int]:
    """One dtype and one shape for all the tensors that have them, and the bits of each."""
    if len(shape) > limits.RANK or not all(map(_is_size, shape)) or _is_hollow(shape):
        raise ValueError
    return dtype, shape, math.prod(shape) * DTYPE_BITS[dtype]


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MOST


def _is_hollow(shape: Sequence[int]) -> bool:
    return 0 in shape and math.prod(filter(None, shape)) > limits.EMPTY_SIZE


def _refuse(name: str, entry: Any, label: str) -> None:
    """Says what is wrong with a name, or with an entry that `_object` did not take."""
    if len(name) > limits.NAME_LENGTH:
        raise InputError(f"{label}: the name {name[:60]}… is past the limit of {limits.NAME_LENGTH} characters.")
    if type(entry) is tuple and _is_text(name):
        return
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = isinstance(shape, list) and all(map(_is_size, (begin, end, *shape)))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or not _is_text(name):
        raise broken_file(label, f"the header's entry for {name} is malformed")
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise broken_file(label, f"{name} has the unknown dtype {dtype!r}")
    if len(shape) > limits.RANK:
        raise InputError(f"{label}: {name} has {len(shape)} axes, past the limit of {limits.RANK}.")
    if _is_hollow(shape):
        raise InputError(f"{label}: {name} {shape} holds no values, and is past the limit of {limits.EMPTY_SIZE:,}.")
    raise broken_file(label, f"{name} takes {end - begin:,} bytes, which does not fit {dtype} {shape}")


def write_header(file: str, tensors: Iterable[Tensor | Tensors], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """A new file's first bytes, and its size."""
    names, forms, offsets = _arranged(tensors)
    ends = list(map(str, offsets))
    entries = zip(repeat(","), map(encode_basestring, names), forms, ends, repeat(","), ends[1:], repeat("]}"))
    text = f"{_opening(metadata)}{''.join(chain.from_iterable(entries))}}}".encode()
    length = _padded(file, len(text))
    return length.to_bytes(8, "little") + text.ljust(length), 8 + length + offsets[-1]


def file_size(file: str, tensors: Iterable[Tensor | Tensors], metadata: Mapping[str, str]) -> int:
    """As `write_header` gives it, without the cost of spelling out each entry."""
    names, forms, offsets = _arranged(tensors)
    powers = (10**power for power in range(1, len(str(offsets[-1]))))
    digits = len(offsets) + sum(len(offsets) - bisect_left(offsets, power) for power in powers)
    numbers = 2 * digits - len("0") - len(str(offsets[-1]))  # the others end one tensor and begin the next
    quoted = len(encode_basestring("".join(names)).encode()) - len('""')
    length = len(_opening(metadata).encode()) + quoted + sum(map(len, forms)) + numbers + len(',"",]}') * len(names)
    return 8 + _padded(file, length + len("}")) + offsets[-1]


def _arranged(tensors: Iterable[Tensor | Tensors]) -> tuple[list[str], list[str], list[int]]:
    """Names, forms and offsets. Widest dtype first, after a header padded to 8, aligns every tensor."""
    by_width: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    sizes = {}
    for named, dtype, shape in tensors:
        form, sizes[form] = _form(dtype, shape)
        own = [named] if isinstance(named, str) else named
        by_width[DTYPE_BITS[dtype]][0].extend(own)
        by_width[DTYPE_BITS[dtype]][1].extend([form] * len(own))
    names, forms = list[str](), list[str]()
    for _, (own_names, own_forms) in sorted(by_width.items(), reverse=True):
        order = sorted(range(len(own_names)), key=own_names.__getitem__)
        names += map(own_names.__getitem__, order)
        forms += map(own_forms.__getitem__, order)
    return names, forms, list(accumulate(map(sizes.__getitem__, forms), initial=0))


def _opening(metadata: Mapping[str, str]) -> str:
    return '{"__metadata__":' + json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, sort_keys=True)


def _padded(file: str, length: int) -> int:
    length += -length % 8
    if length > limits.HEADER_BYTES:
        raise InputError(f"{file}: its header would pass safetensors' limit. Use a smaller --max-shard-size.")
    return length


@lru_cache(maxsize=1024)
def _form(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    """What stands between a tensor's name and its offsets, and its size."""
    return f':{{"dtype":"{dtype}","shape":[{",".join(map(str, shape))}],"data_offsets":[', Tensor(
        "", dtype, shape
    ).nbytes
