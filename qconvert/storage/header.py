"""The safetensors header, read and written.

The library's own reader neither gives offsets nor names the tensor at fault, and needs the whole file at hand, so
this one guards local and remote input alike. The library checks every file that we write.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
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


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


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
    tensors, offsets, position = {}, {}, 0
    for begin, end, tensor in sorted(_entry(name, entry, label) for name, entry in entries.items()):
        if begin != position:
            raise broken_file(
                label, f"{tensor.name} {'leaves a gap after' if begin > position else 'overlaps'} the tensor before it"
            )
        tensors[tensor.name], offsets[tensor.name], position = tensor, 8 + length + begin, end
    excess = size - (8 + length + position)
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
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = isinstance(shape, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in (begin, end, *shape))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or not _is_text(name):
        raise broken_file(label, f"the header's entry for {name} is malformed")
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise broken_file(label, f"{name} has the unknown dtype {dtype!r}")
    if len(shape) > limits.RANK:
        raise InputError(f"{label}: {name} has {len(shape)} axes, past the limit of {limits.RANK}.")
    if math.prod(shape) * DTYPE_BITS[dtype] != 8 * (end - begin):
        raise broken_file(label, f"{name} takes {end - begin:,} bytes, which does not fit {dtype} {shape}")
    return begin, end, Tensor(name, sys.intern(dtype), _shared(*shape))


def write_header(file: str, tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """A new file's first bytes, and its size. Widest dtype first, after a header padded to 8, aligns every tensor."""
    encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, sort_keys=True).encode
    entries, position = [f'"__metadata__":{encode(metadata)}'], 0
    for name, dtype, shape in sorted(sorted(tensors), key=lambda tensor: -DTYPE_BITS[tensor.dtype]):
        form, size = _form(dtype, shape)
        entries.append(f'{encode(name)}:{{{form},"data_offsets":[{position},{position + size}]}}')
        position += size
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        raise InputError(f"{file}: its header would pass safetensors' limit. Use a smaller --max-shard-size.")
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + position


@lru_cache(maxsize=1024)
def _form(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]', Tensor("", dtype, shape).nbytes


@lru_cache(maxsize=1024)
def _shared(*sizes: int) -> tuple[int, ...]:
    """One tuple for all the tensors of a shape, which may be hundreds of thousands."""
    return sizes
