"""The safetensors header, read and written.

The library's own reader neither gives offsets nor names the tensor at fault, and needs the whole file at hand, so
this one guards local and remote input alike. The library checks every file that we write.
"""

import json
import math
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, repeat
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from qconvert.errors import InputError
from qconvert.storage import limits
from qconvert.storage.documents import broken_file, parse_json

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
_MOST = 1 << 63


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


@dataclass(frozen=True)
class Shard:
    file: str  # relative to the checkpoint's folder
    metadata: Mapping[str, str]
    tensors: Mapping[str, Tensor]  # in the order of their data
    offsets: Mapping[str, int]  # from the start of the file
    size: int


def read_header(file: str, label: str, size: int, read: Callable[[int, int], bytes]) -> Shard:
    """`read(offset, count)` gives bytes of the file, which has `size` in all."""
    start = read(0, min(size, 8))
    if start == b"version ":
        raise broken_file(label, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
    length = int.from_bytes(start, "little")
    if size < 8 or 8 + length > size:
        raise broken_file(label, f"it is cut short or is not a safetensors file ({size:,} bytes, and no whole header)")
    if length > limits.HEADER_BYTES:
        raise InputError(f"{label}: its header has {length:,} bytes, past the limit of {limits.HEADER_BYTES:,}.")
    try:
        entries = parse_json(read(8, length).decode(), label)
    except UnicodeDecodeError:
        raise broken_file(label, "its header is not UTF-8 text") from None
    if not isinstance(entries, dict):
        raise broken_file(label, "its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(_is_text(key) and _is_text(text) for key, text in metadata.items()):
        raise broken_file(label, "its header's metadata holds something other than text")
    tensors, offsets, data, position = {}, {}, 8 + length, 0
    for begin, end, tensor in sorted(map(_entry, entries, entries.values(), repeat(label))):
        if begin != position:
            raise broken_file(
                label, f"{tensor.name} {'leaves a gap after' if begin > position else 'overlaps'} the tensor before it"
            )
        name = tensor.name
        tensors[name], offsets[name], position = tensor, data + begin, end
    excess = size - (data + position)
    if excess:
        raise broken_file(
            label, f"it is {abs(excess):,} bytes {'longer' if excess > 0 else 'shorter'} than its header says"
        )
    return Shard(file, metadata, tensors, offsets, size)


def _is_text(value: Any) -> bool:
    """JSON can spell half a surrogate pair, which UTF-8 cannot."""
    return isinstance(value, str) and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value))


def _entry(name: str, entry: Any, label: str) -> tuple[int, int, Tensor]:
    if len(name) > limits.NAME_LENGTH:
        raise InputError(f"{label}: the name {name[:60]}… is past the limit of {limits.NAME_LENGTH} characters.")
    try:
        dtype, listed, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        shape, count = _shape(*listed)
        sound = type(listed) is list and type(begin) is type(end) is int and 0 <= begin < _MOST and 0 <= end < _MOST
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or not (name.isascii() or _is_text(name)):
        raise broken_file(label, f"the header's entry for {name} is malformed")
    if type(dtype) is not str or dtype not in DTYPE_BITS:
        raise broken_file(label, f"{name} has the unknown dtype {dtype!r}")
    if len(shape) > limits.RANK:
        raise InputError(f"{label}: {name} has {len(shape)} axes, past the limit of {limits.RANK}.")
    if count * DTYPE_BITS[dtype] != 8 * (end - begin):
        raise broken_file(label, f"{name} takes {end - begin:,} bytes, which does not fit {dtype} {listed}")
    return begin, end, Tensor(name, sys.intern(dtype), shape)


@lru_cache(maxsize=1024, typed=True)
def _shape(*sizes: int) -> tuple[tuple[int, ...], int]:
    """One tuple for all the tensors of a shape, which may be hundreds of thousands, and its count of values."""
    if not all(type(size) is int and 0 <= size < _MOST for size in sizes):
        raise ValueError
    return sizes, math.prod(sizes[: limits.RANK])  # more axes are refused, and their product could take minutes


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
