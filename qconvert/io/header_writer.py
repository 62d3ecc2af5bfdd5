"""Writing the header of a safetensors file. The library checks every file that we write.

The JSON is joined from pieces, since `json.dumps` would need a dict and two lists for each of 300,000 tensors.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, repeat
from json.encoder import encode_basestring
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.header import DTYPE_BITS, LENGTH_BYTES, Tensor, Tensors

_ALIGNMENT = 8  # the header is padded with spaces to a multiple of this many bytes
_ENTRY_PUNCTUATION = ',"",]}'  # all of an entry but its name, its description and its two offsets


class _Arrangement(NamedTuple):
    """A file's tensors in the order of their data."""

    names: list[str]
    descriptions: list[str]  # the JSON that stands between each name and its offsets
    offsets: list[int]  # one more than there are tensors: each begins at one offset, and ends at the next


def write_header(file: str, tensors: Iterable[Tensor | Tensors], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """Returns the bytes that come before the data in a new file of these tensors, and the size of the whole file."""
    names, descriptions, offsets = _arrange(tensors)
    quoted_names = map(encode_basestring, names)
    begins = list(map(str, offsets))
    ends = begins[1:]
    entry_pieces = zip(repeat(","), quoted_names, descriptions, begins, repeat(","), ends, repeat("]}"))
    entries = "".join(chain.from_iterable(entry_pieces))
    text = f"{_opening(metadata)}{entries}}}".encode()
    length = _padded_length(file, len(text))
    head = length.to_bytes(LENGTH_BYTES, "little") + text.ljust(length)
    return head, len(head) + offsets[-1]


def file_size(file: str, tensors: Iterable[Tensor | Tensors], metadata: Mapping[str, str]) -> int:
    """Returns the file size that `write_header` would, without the cost of spelling out each entry."""
    names, descriptions, offsets = _arrange(tensors)
    data_size = offsets[-1]
    length = len(_opening(metadata).encode()) + len("}")
    length += len(encode_basestring("".join(names)).encode()) - len('""')
    length += sum(map(len, descriptions))
    length += len(_ENTRY_PUNCTUATION) * len(names)
    # Every offset but the first and the last is written twice: it ends one tensor and begins the next.
    length += 2 * _digit_count(offsets) - len("0") - len(str(data_size))
    return LENGTH_BYTES + _padded_length(file, length) + data_size


def _digit_count(ascending: Sequence[int]) -> int:
    """Returns how many decimal digits these sorted numbers have in all."""
    digits = len(ascending)
    for exponent in range(1, len(str(ascending[-1]))):
        digits += len(ascending) - bisect_left(ascending, 10**exponent)
    return digits


def _arrange(tensors: Iterable[Tensor | Tensors]) -> _Arrangement:
    """Orders tensors by name within each width of dtype. Putting the widest first aligns every tensor."""
    names_by_width: dict[int, list[str]] = defaultdict(list)
    descriptions_by_width: dict[int, list[str]] = defaultdict(list)
    sizes = {}
    for name_or_names, dtype, shape in tensors:
        description, size = _describe(dtype, shape)
        sizes[description] = size
        group = [name_or_names] if isinstance(name_or_names, str) else name_or_names
        width = DTYPE_BITS[dtype]
        names_by_width[width].extend(group)
        descriptions_by_width[width].extend([description] * len(group))

    names: list[str] = []
    descriptions: list[str] = []
    for width in sorted(names_by_width, reverse=True):
        unsorted_names = names_by_width[width]
        unsorted_descriptions = descriptions_by_width[width]
        order = sorted(range(len(unsorted_names)), key=unsorted_names.__getitem__)
        names += [unsorted_names[index] for index in order]
        descriptions += [unsorted_descriptions[index] for index in order]
    tensor_sizes = [sizes[description] for description in descriptions]
    return _Arrangement(names, descriptions, offsets=list(accumulate(tensor_sizes, initial=0)))


@lru_cache(maxsize=1024)
def _describe(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    """Returns the JSON that stands between such a tensor's name and its offsets, and the bytes of its data."""
    axes = ",".join(map(str, shape))
    description = f':{{"dtype":"{dtype}","shape":[{axes}],"data_offsets":['
    return description, Tensor("", dtype, shape).nbytes


def _opening(metadata: Mapping[str, str]) -> str:
    """Returns the header's JSON up to its first tensor."""
    return '{"__metadata__":' + json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, sort_keys=True)


def _padded_length(file: str, length: int) -> int:
    """Rounds a header's length up to the alignment, and refuses one that is too long for the library to read."""
    length += -length % _ALIGNMENT
    if length > limits.HEADER_BYTES:
        raise InputError(f"{file}: its header would pass safetensors' limit. Use a smaller --max-shard-size.")
    return length
