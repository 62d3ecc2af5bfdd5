"""From a checkpoint's tensors to its logical weights. Every tensor is claimed once, but a scale that pieces share."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits
from qconvert.io.header import Tensor
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.interfaces import FLOATS, PART_NAME, Catalog, Hints, Reader
from qconvert.layouts.common.irregular_layers import weight_reader
from qconvert.layouts.common.unread_encodings import refuse_unread, unread
from qconvert.layouts.mixed import MixedReader, read_alone
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.layouts.modelopt_file import split_layers
from qconvert.layouts.registry import DENSE, READERS
from qconvert.layouts.stamp import KEY, Stamp, read_stamp
from qconvert.weights.weight import Weight, Weights

if TYPE_CHECKING:
    from qconvert.models.model import Model

_INTEGERS = ("I8", "U8", "I16", "U16", "I32", "U32")
_RUNTIME_SCALE = re.compile(
    r"\.(?:[qkv]|kv|prob|input|output|activation)_(?:scale|global_scale|zero_point)$|(?:^|\.)(?:scaled_fp8|scale_input|qscale_act)$"
)


@dataclass(frozen=True)
class Reading:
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
        """Whether the library that saved it has renamed, altered or dropped tensors, so that only it can load them."""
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
        if self.faults:
            raise BrokenCheckpointError(self.faults[0])
        return self


def merged_metadata(each: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Where shards differ, the first counts."""
    return {key: value for held in reversed(each) for key, value in held.items()}


def read_checkpoint(checkpoint: Checkpoint, hints: Hints | None = None) -> Reading:
    each = [shard.metadata for shard in checkpoint.shards]
    metadata = merged_metadata(each)
    stamp = read_stamp(metadata, checkpoint.label)
    quantization = quantization_of(checkpoint.config)
    # In a folder the config alone counts, as it does to a loader. A file is described by its own header first.
    if checkpoint.is_file or checkpoint.config_file is None:
        stamps = (read_stamp(held, checkpoint.label).quantization_config for held in each)
        if stamp != Stamp():
            quantization = next(filter(None, stamps), {})
    catalog = Catalog(
        checkpoint.tensors,
        quantization,
        checkpoint.config,
        metadata,
        checkpoint.document,
        checkpoint.read,
        hints or Hints(),
        each,
    )
    reading = read_catalog(catalog)
    return replace(reading, faults=[*split_layers(catalog, checkpoint), *reading.faults], stamp=stamp)


def _reader_of(catalog: Catalog) -> Reader | None:
    kind = next((kind for kind in READERS if kind.recognises(catalog)), None)
    if kind is None and catalog.method:
        raise unread("The config", f"says that this model is quantized with {catalog.method:.60}")
    refuse_unread(catalog, kind.signs if kind else ())
    if kind is None and catalog.quantization:
        raise unread("The config", "says that this model is quantized with a method that it does not name")
    return kind(catalog) if kind else None


def _claim(owners: dict[str, Weight], weight: Weight) -> None:
    for tensor in _within_limits(weight).tensors:
        owner = owners.setdefault(tensor.name, weight)
        if owner is not weight and not (owner.inherits and weight.inherits):
            raise InputError(f"{tensor.name} could belong to {owner.name} or to {weight.name}.")


def _read_quantized(
    reader: Reader, expected: Mapping[str, Weight]
) -> tuple[Reader, dict[str, Weight], dict[str, Finding]]:
    """The reader that answers for all of them, each part's weight, and the fault of each that cannot be decoded."""
    owners: dict[str, Weight] = {}
    broken: dict[str, Finding] = {}
    departures: dict[str, tuple[Weight, Finding | None]] = {}
    modules = list(reader.modules())
    read = weight_reader(reader, modules)
    for module in modules:
        try:
            weight = read(module)
        except BrokenCheckpointError as error:
            broken[module] = error.finding
            continue
        if (same := expected.get(weight.name)) and same == weight:
            weight = same
        _claim(owners, weight)
        if objection := reader.contradiction(weight):
            departures[weight.module] = weight, objection
    if reader.admits_others:
        unclaimed = {name: tensor for name, tensor in reader.catalog.tensors.items() if name not in owners}
        for module, found in read_alone(reader, unclaimed, broken).items():
            if isinstance(found, Finding):
                broken[module] = found
                continue
            _claim(owners, found)
            departures[found.module] = found, broken.pop(module, None)
            if found.inherits:  # its parent was taken for a scale with no weight
                broken.pop(module.rpartition(".")[0], None)
    return MixedReader(reader, departures) if departures else reader, owners, broken


def read_catalog(catalog: Catalog, expected: Mapping[str, Weight] | None = None) -> Reading:
    """A weight that is read just as it is `expected` is not kept twice. They have no other effect."""
    main = _reader_of(catalog)
    reader, owners, broken = _read_quantized(main, expected or {}) if main else (None, {}, {})
    faults = list(broken.values())
    weights: dict[str, Weight | Tensor] = {}
    # Some models have parameters with these names. Our own outputs say whether they hold any such scale at all.
    has_loose = reader is not None and (KEY not in catalog.metadata or read_stamp(catalog.metadata, "").cache_scales)
    per_head, loose = bool(catalog.quantization.get("kv_cache_scheme")), []
    endings = tuple(filter(PART_NAME.fullmatch, catalog.last_names))
    by_mlx = catalog.metadata.get("format") == MLX
    if reader is None and not endings and catalog.dtypes <= {*FLOATS}:  # no tensor needs a second look
        return Reading(None, Weights(catalog.tensors), [], [], Stamp(), by_mlx)
    for name, tensor in catalog.tensors.items():
        owner: Weight | Tensor | None = owners.get(name)
        if owner is None:
            if broken and _is_part_of(name, broken):
                continue
            if has_loose and _RUNTIME_SCALE.search(name) and (per_head or math.prod(tensor.shape) <= 1):
                loose.append(tensor)
                continue
            if (tensor.dtype not in FLOATS or name.endswith(endings)) and (orphan := _orphan(tensor)):
                faults.append(orphan)
                continue
            owner = tensor
        elif isinstance(owner, Weight) and owner.data.tensor.name != name:
            continue
        if weights.setdefault(owner.name, owner) is not owner:
            problem = "it is stored both unquantized and quantized"
            faults.append(
                Finding(
                    FindingCode.DUPLICATE_TENSOR,
                    owner.name,
                    problem,
                    "A loader takes either one",
                    "Remove the stale one",
                )
            )
    return Reading(reader, Weights(weights), loose, faults, Stamp(), by_mlx)


def _is_part_of(name: str, keys: Container[str]) -> bool:
    module, dot, last = name.rpartition(".")
    if last.endswith("bias"):
        return False
    if module.partition(".weight")[0] in keys:  # bitsandbytes keeps its parts under the weight's name
        return True
    words = last.split("_")
    return module in keys or any(module + dot + "_".join(words[:count]) in keys for count in range(1, len(words) + 1))


def _orphan(tensor: Tensor) -> Finding | None:
    """The fault, if a tensor that no weight claims is not a dense one."""
    name, dtype, shape = tensor
    if dtype in _INTEGERS and len(shape) > 1 and name.rpartition(".")[2] == "weight":
        problem = f"it holds integer codes ({dtype}) with no scale that qconvert knows"
    elif name.endswith((".qweight", ".qzeros", ".g_idx")):
        problem = "it is part of a GPTQ or AWQ weight, which cannot be decoded without that config"
    elif dtype.startswith(("F8", "F6_", "F4")) or PART_NAME.fullmatch(name.rpartition(".")[2]):
        problem = f"it looks like part of a quantized weight ({dtype}), but belongs to none"
    else:
        return None
    mend = "Restore the weight's other parts and its config, or remove it"
    return Finding(FindingCode.ORPHAN_PART, name, problem, "A loader drops it, or casts it with no scale", mend)


def _within_limits(weight: Weight) -> Weight:
    if weight.geometry[2] > limits.COLUMNS:
        raise InputError(
            f"{weight.name} has rows of {weight.geometry[2]:,} values, past the limit of {limits.COLUMNS:,}."
        )
    return weight
