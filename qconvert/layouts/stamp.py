"""Our own entry in each shard's header metadata, by which a file describes itself."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from qconvert.errors import InputError
from qconvert.io import stored_digests
from qconvert.io.json_documents import Json, broken_file, parse_object
from qconvert.schemes.scaling import MAX_MARGIN, RULES

KEY = stored_digests.STAMP_KEY
VERSION = 1


@dataclass(frozen=True)
class Stamp:
    """How a shard was made. A shard of another tool's has the default in every field."""

    dtype: str = ""  # the model's dense dtype
    quantization_config: Json = field(default_factory=dict)  # as far as this shard needs it
    stacked_experts: str = ""  # how the source stacked the experts that are now apart: a `Stacking` name
    been_through: dict[str, list[str]] = field(default_factory=dict)  # this shard's weights, by each earlier scheme
    cache_scales: bool = False  # it may hold scales that belong to no weight; if not, such names are parameters
    scale_rule: str = "max"
    margin: int = 0
    method: str = ""  # that chose all its codes; blank if some came from another tool, and in the first release
    cast: bool = False  # dense tensors have been rounded to another dtype
    adapters: list[str] = field(default_factory=list)  # the digest of each adapter that is merged into the model
    transforms: list[str] = field(default_factory=list)  # the digest of each transform that it has been through

    def text(self, tensors: int = 0) -> str:
        """Returns the JSON for a header, without its empty fields, and with room for the digests of so many tensors."""
        fields = {stored_digests.FIELD: stored_digests.blank(tensors), **vars(self)}
        filled = {key: value for key, value in fields.items() if value}
        return json.dumps({"version": VERSION, **filled}, separators=(",", ":"))


def read_stamp(metadata: Mapping[str, str], label: str) -> Stamp:
    """Returns the stamp in a header's metadata, or the default one if it has none. Errors name the file by `label`."""
    if KEY not in metadata:
        return Stamp()
    document = parse_object(metadata[KEY], f"{label} (header metadata)")
    if document.get("version") != VERSION:
        raise InputError(f"{label} has qconvert metadata of version {document.get('version')!r}. Upgrade qconvert.")
    defaults = asdict(Stamp())
    fields = {key: document[key] for key in defaults if key in document}
    has_right_types = all(type(value) is type(defaults[key]) for key, value in fields.items())
    stamp = Stamp(**fields)
    if not has_right_types or not _has_valid_values(stamp):
        raise broken_file(label, "its qconvert metadata is malformed")
    return stamp


def _has_valid_values(stamp: Stamp) -> bool:
    """Returns whether the contents of a stamp's fields are valid, given that the fields have the right types."""
    for names in (*stamp.been_through.values(), stamp.adapters, stamp.transforms):
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return False
    return stamp.scale_rule in RULES and 0 <= stamp.margin <= MAX_MARGIN
