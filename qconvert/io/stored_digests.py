"""The digests that our shards store of their tensors, as the first field of the stamp. docs/numerics.md has the format.

The field's length depends only on the number of tensors, so it is planned blank and filled in when the shard is sealed.
"""

import base64
import re
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b

from qconvert.io.header import Tensor
from qconvert.io.json_documents import broken_file, parse_object

STAMP_KEY, FIELD = "qconvert", "digests"
_ENTRY = struct.Struct("<8sQ")
# A quote with no backslash before it cannot lie inside another entry's text.
_IN_HEAD = re.compile(rb',"qconvert":"\{\\"version\\":\d+,\\"digests\\":\\"([^\\]*)')


def key_of(name: str) -> bytes:
    return blake2b(name.encode(), digest_size=8).digest()


@lru_cache(maxsize=1024)
def salt_of(dtype: str, shape: tuple[int, ...]) -> int:
    """It makes a digest cover the header's entry too."""
    return int.from_bytes(key_of(f"{dtype}{list(shape)}"), "little")


def blank(tensors: int) -> str:
    return base64.b64encode(bytes(_ENTRY.size * tensors)).decode()


def filled(head: bytes, digests: Iterable[tuple[Tensor, int]]) -> bytes:
    entries = [_ENTRY.pack(key_of(name), digest ^ salt_of(dtype, shape)) for (name, dtype, shape), digest in digests]
    result = _with_field(head, base64.b64encode(b"".join(sorted(entries))))
    assert len(result) == len(head)
    return result


def same_but_for_digests(head: bytes, other: bytes) -> bool:
    return _with_field(head, b"") == _with_field(other, b"")


def _with_field(head: bytes, content: bytes) -> bytes:
    found = _IN_HEAD.search(head)
    return head[: found.start(1)] + content + head[found.end(1) :] if found else head


def read_digests(metadata: Mapping[str, str], label: str) -> dict[bytes, int]:
    """By the key of each tensor's name, still salted."""
    stamp = parse_object(metadata[STAMP_KEY], f"{label} (header metadata)") if STAMP_KEY in metadata else {}
    try:
        return dict(_ENTRY.iter_unpack(base64.b64decode(stamp.get(FIELD, ""), validate=True)))
    except (TypeError, ValueError, struct.error):
        raise broken_file(label, "the digests in its qconvert metadata are malformed") from None
