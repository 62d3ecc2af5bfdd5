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

STAMP_KEY = "qconvert"  # in the header's metadata
FIELD = "digests"  # in the stamp
_ENTRY = struct.Struct("<8sQ")  # the key of a tensor's name, and its salted digest
# The field is overwritten in place, so that no other byte of the header moves and 300,000 entries are not parsed again.
# A quote with no backslash before it cannot lie inside another entry's text.
_FIELD_IN_HEADER = re.compile(rb',"qconvert":"\{\\"version\\":\d+,\\"digests\\":\\"([^\\]*)')


def key_of(name: str) -> bytes:
    """Returns the eight bytes that stand for a tensor's name in the field."""
    return blake2b(name.encode(), digest_size=8).digest()


@lru_cache(maxsize=1024)
def salt_of(dtype: str, shape: tuple[int, ...]) -> int:
    """Returns the number that a stored digest is XORed with, so that it covers the dtype and shape too."""
    return int.from_bytes(key_of(f"{dtype}{list(shape)}"), "little")


def blank(tensors: int) -> str:
    """Returns a placeholder as long as the field of a shard with so many tensors."""
    return base64.b64encode(bytes(_ENTRY.size * tensors)).decode()


def with_digests(head: bytes, digests: Iterable[tuple[Tensor, int]]) -> bytes:
    """Returns a shard's header with these digests in place of its blank field."""
    entries = []
    for (name, dtype, shape), digest in digests:
        entries.append(_ENTRY.pack(key_of(name), digest ^ salt_of(dtype, shape)))
    field = base64.b64encode(b"".join(sorted(entries)))
    filled_head = _with_field(head, field)
    assert len(filled_head) == len(head)
    return filled_head


def same_but_for_digests(head: bytes, other: bytes) -> bool:
    """Returns whether two headers are equal outside the field."""
    return _with_field(head, b"") == _with_field(other, b"")


def _with_field(head: bytes, content: bytes) -> bytes:
    match = _FIELD_IN_HEADER.search(head)
    if match is None:
        return head
    return head[: match.start(1)] + content + head[match.end(1) :]


def read_digests(metadata: Mapping[str, str], label: str) -> dict[bytes, int]:
    """Returns the digests in a shard's metadata, still salted, by the key of each tensor's name."""
    if STAMP_KEY not in metadata:
        return {}
    stamp = parse_object(metadata[STAMP_KEY], f"{label} (header metadata)")
    try:
        entries = base64.b64decode(stamp.get(FIELD, ""), validate=True)
        return dict(_ENTRY.iter_unpack(entries))
    except (TypeError, ValueError, struct.error):
        raise broken_file(label, "the digests in its qconvert metadata are malformed") from None
