"""From a checkpoint's tensors to its logical weights. Every tensor is claimed once, but a scale that pieces share."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.irregular_layers import weight_reader
from qconvert.layouts.common.reader_and_writer import FLOATS, PART_NAME, Catalog, Hints, Reader
from qconvert.layouts.common.unread_encodings import refuse_unread, unread
from qconvert.layouts.mixed import Departure, MixedReader, read_unclaimed
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.layouts.modelopt.diffusers_export import split_layers
from qconvert.layouts.registry import DENSE, READERS
from qconvert.layouts.stamp import KEY, Stamp, read_stamp
from qconvert.weights.weight import Weight, Weights

if TYPE_CHECKING:
    from qconvert.models.model import Model

_INTEGERS = ("I8", "U8", "I16", "U16", "I32", "U32")
# The names of scales for activations or the key-value cache.
_RUNTIME_SCALE = re.compile(
    r"\.(?:[qkv]|kv|prob|input|output|activation)_(?:scale|global_scale|zero_point)$"
    r"|(?:^|\.)(?:scaled_fp8|scale_input|qscale_act)$"
)


@dataclass(frozen=True)
class Reading:
    """A checkpoint's weights, as its layout's reader found them."""

    reader: Reader | None  # None for a dense checkpoint
    weights: Weights  # in the order of the files
    loose: Sequence[Tensor]  # companions that belong to no weight, such as a key-value cache's scales
    faults: Sequence[Finding]  # each keeps a weight from being decoded
    stamp: Stamp
    saved_by_mlx: bool = False

    @property
    def layout(self) -> str:
        return self.reader.name if self.reader else DENSE

    def is_rearranged(self, model: "Model") -> bool:
        """Returns whether the library that saved it renamed, altered or dropped tensors, so that no other loads it."""
        if not self.saved_by_mlx:
            return False
        from qconvert.layouts.mlx.rearranging import is_rearranged  # `inspect` has to start quickly

        return is_rearranged(model)

    def header_format(self, model: "Model") -> str:
        """Returns the `format` for the header metadata of what is made from it."""
        return MLX if self.is_rearranged(model) else "pt"

    def counterparts(self, model: "Model", original: "Reading", original_model: "Model") -> Mapping[str, Weight]:
        """Returns the weights of the original that this checkpoint should have, under the names that it gives them."""
        if self.layout != MLX and not self.saved_by_mlx:
            return original.weights
        from qconvert.layouts.mlx.rearranging import converted_weights  # `inspect` has to start quickly

        is_renamed = self.is_rearranged(model) and not original.is_rearranged(original_model)
        return converted_weights(original.weights, original_model, self.weights, is_renamed)

    def whole(self) -> "Reading":
        """Returns this reading if every weight can be decoded, and raises the first fault otherwise."""
        if self.faults:
            raise BrokenCheckpointError(self.faults[0])
        return self


def read_checkpoint(checkpoint: Checkpoint, hints: Hints | None = None) -> Reading:
    """Returns a checkpoint's weights, from its headers, its config and a few small tensors."""
    shard_metadata = [shard.metadata for shard in checkpoint.shards]
    metadata = merged_metadata(shard_metadata)
    stamp = read_stamp(metadata, checkpoint.label)
    catalog = Catalog(
        tensors=checkpoint.tensors,
        quantization=_quantization_config(checkpoint, stamp),
        config=checkpoint.config,
        metadata=metadata,
        document=checkpoint.document,
        read=checkpoint.read,
        hints=hints or Hints(),
        shard_metadata=shard_metadata,
    )
    reading = read_catalog(catalog)
    return replace(reading, faults=[*split_layers(catalog, checkpoint), *reading.faults], stamp=stamp)


def merged_metadata(shard_metadata: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Returns the header metadata of all shards as one mapping. Where shards differ, the first counts."""
    merged: dict[str, str] = {}
    for metadata in reversed(shard_metadata):
        merged.update(metadata)
    return merged


def _quantization_config(checkpoint: Checkpoint, stamp: Stamp) -> Json:
    """Returns the section that says how a checkpoint is quantized.

    In a folder the config alone counts, as it does to a loader. A file is described by our stamp in its header first.
    """
    in_config = quantization_of(checkpoint.config)
    is_folder_with_config = not checkpoint.is_file and checkpoint.config_file is not None
    if is_folder_with_config or stamp == Stamp():
        return in_config
    for shard in checkpoint.shards:
        in_header = read_stamp(shard.metadata, checkpoint.label).quantization_config
        if in_header:
            return in_header
    return {}


def read_catalog(catalog: Catalog, expected: Mapping[str, Weight] | None = None) -> Reading:
    """Returns the weights that a catalog's tensors make up, whether they are stored or only planned.

    `expected` only saves memory: a weight that is read just as it is there is not kept twice.
    """
    reader = _reader_of(catalog)
    claims = _Claims()
    if reader:
        _read_declared(reader, claims, expected or {})
        if reader.admits_others:
            _read_departures(reader, claims)
        if claims.departures:
            reader = MixedReader(reader, claims.departures)
    return _with_unclaimed_tensors(catalog, reader, claims)


def _reader_of(catalog: Catalog) -> Reader | None:
    """Returns the first reader that recognises the checkpoint, or None if it is dense. Other encodings are refused."""
    reader_class = next((candidate for candidate in READERS if candidate.recognises(catalog)), None)
    if reader_class:
        refuse_unread(catalog, readable=reader_class.signs)
        return reader_class(catalog)
    if catalog.method:
        raise unread("The config", f"says that this model is quantized with {catalog.method:.60}")
    refuse_unread(catalog)
    if catalog.quantization:
        raise unread("The config", "says that this model is quantized with a method that it does not name")
    return None


@dataclass
class _Claims:
    """What is known so far of a checkpoint's quantized weights."""

    owners: dict[str, Weight] = field(default_factory=dict)  # by the name of each of their tensors
    broken: dict[str, Finding] = field(default_factory=dict)  # by module: why its weight cannot be decoded
    departures: dict[str, Departure] = field(default_factory=dict)  # by module

    def claim(self, weight: Weight) -> None:
        """Records that a weight's tensors belong to it, and raises if one already belongs to another."""
        columns = weight.geometry[2]
        if columns > limits.COLUMNS:
            raise InputError(f"{weight.name} has rows of {columns:,} values, past the limit of {limits.COLUMNS:,}.")
        for tensor in weight.tensors:
            owner = self.owners.setdefault(tensor.name, weight)
            if owner is not weight and not (owner.inherits and weight.inherits):
                raise InputError(f"{tensor.name} could belong to {owner.name} or to {weight.name}.")


def _read_declared(reader: Reader, claims: _Claims, expected: Mapping[str, Weight]) -> None:
    """Adds to the claims each weight that the layout's reader finds, or the fault that keeps it from being decoded."""
    modules = list(reader.modules())
    read_weight = weight_reader(reader, modules)
    for module in modules:
        try:
            weight = read_weight(module)
        except BrokenCheckpointError as error:
            claims.broken[module] = error.finding
            continue
        expected_weight = expected.get(weight.name)
        if expected_weight is not None and expected_weight == weight:
            weight = expected_weight
        claims.claim(weight)
        objection = reader.contradiction(weight)
        if objection:
            claims.departures[weight.module] = Departure(weight, objection)


def _read_departures(reader: Reader, claims: _Claims) -> None:
    """Adds to the claims the weights that the layout's reader left, and that follow another convention."""
    unclaimed = {name: tensor for name, tensor in reader.catalog.tensors.items() if name not in claims.owners}
    for module, outcome in read_unclaimed(reader, unclaimed, claims.broken).items():
        if isinstance(outcome, Finding):
            claims.broken[module] = outcome
            continue
        claims.claim(outcome)
        objection = claims.broken.pop(module, None)
        claims.departures[outcome.module] = Departure(outcome, objection)
        if outcome.inherits:  # its parent was taken for a scale with no weight
            claims.broken.pop(module.rpartition(".")[0], None)


def _with_unclaimed_tensors(catalog: Catalog, reader: Reader | None, claims: _Claims) -> Reading:
    """Returns the reading in which each tensor that no weight has claimed is a dense weight, loose, or a fault."""
    # Some models have parameters with the names of runtime scales. Our own outputs say whether they hold any.
    may_have_loose = reader is not None
    if may_have_loose and KEY in catalog.metadata:
        may_have_loose = read_stamp(catalog.metadata, "").cache_scales
    may_have_scales_per_head = bool(catalog.quantization.get("kv_cache_scheme"))
    part_names = tuple(filter(PART_NAME.fullmatch, catalog.last_names))
    saved_by_mlx = catalog.metadata.get("format") == MLX
    if reader is None and not part_names and catalog.dtypes.issubset(FLOATS):  # no tensor needs a second look
        return Reading(None, Weights(catalog.tensors), loose=[], faults=[], stamp=Stamp(), saved_by_mlx=saved_by_mlx)

    weights: dict[str, Weight | Tensor] = {}
    loose = []
    faults = list(claims.broken.values())
    for name, tensor in catalog.tensors.items():
        owner = claims.owners.get(name)
        if owner is None:
            if claims.broken and _is_part_of(name, claims.broken):
                continue
            is_runtime_scale = may_have_loose and _RUNTIME_SCALE.search(name) is not None
            if is_runtime_scale and (may_have_scales_per_head or math.prod(tensor.shape) <= 1):
                loose.append(tensor)
                continue
            may_be_orphan = tensor.dtype not in FLOATS or name.endswith(part_names)
            fault = _orphan_fault(tensor) if may_be_orphan else None
            if fault:
                faults.append(fault)
                continue
        elif owner.data.tensor.name != name:  # a quantized weight takes its place in the order from its codes
            continue
        entry = owner or tensor
        if weights.setdefault(entry.name, entry) is not entry:
            faults.append(_duplicate_fault(entry.name))
    return Reading(reader, Weights(weights), loose=loose, faults=faults, stamp=Stamp(), saved_by_mlx=saved_by_mlx)


def _is_part_of(name: str, modules: Container[str]) -> bool:
    """Returns whether a tensor is a part of the weight of one of these modules, given as a reader's keys."""
    module, dot, last_name = name.rpartition(".")
    if last_name.endswith("bias"):
        return False
    if module in modules or module.partition(".weight")[0] in modules:  # bitsandbytes has parts under `weight`
        return True
    # A stack's parts add words to its name, as `down_proj_scale` does to `down_proj`.
    words = last_name.split("_")
    return any(module + dot + "_".join(words[:count]) in modules for count in range(1, len(words) + 1))


def _orphan_fault(tensor: Tensor) -> Finding | None:
    """Returns the fault of a tensor that no weight claims, or None if it can be a dense weight."""
    name, dtype, shape = tensor
    last_name = name.rpartition(".")[2]
    if dtype in _INTEGERS and len(shape) > 1 and last_name == "weight":
        problem = f"it holds integer codes ({dtype}) with no scale that qconvert knows"
    elif name.endswith((".qweight", ".qzeros", ".g_idx")):
        problem = "it is part of a GPTQ or AWQ weight, which cannot be decoded without that config"
    elif dtype.startswith(("F8", "F6_", "F4")) or PART_NAME.fullmatch(last_name):
        problem = f"it looks like part of a quantized weight ({dtype}), but belongs to none"
    else:
        return None
    mend = "Restore the weight's other parts and its config, or remove it"
    return Finding(FindingCode.ORPHAN_PART, name, problem, "A loader drops it, or casts it with no scale", mend)


def _duplicate_fault(name: str) -> Finding:
    return Finding(
        FindingCode.DUPLICATE_TENSOR,
        name,
        problem="it is stored both unquantized and quantized",
        effect="A loader takes either one",
        mend="Remove the stale one",
    )
