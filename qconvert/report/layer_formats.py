"""A checkpoint's formats, for its summary: which layers have which scheme, its KV cache, and its earlier schemes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.cache_settings import SCALE_ENDINGS, cache_format_name, declared_cache
from qconvert.layouts.common.config_section import quantization_of
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Weight, precision_of

MOST_LAYERS = 8  # kinds of layer that are named for one format
_BLOCK_NUMBER = re.compile(r"\.(\d{1,9})\.")
_EXPERT_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class WeightFormat(NamedTuple):
    """How a weight is stored and served."""

    scheme: str  # empty for a weight that is stored unquantized
    precision: str  # such as W4A16


# A stack of blocks, such as `model.layers`, and a module within each, with `*` for any expert's number.
# A module that is in no block has an empty stack.
_LayerKind = tuple[str, str]
_BlocksByFormat = dict[WeightFormat, set[int]]


def format_of(weight: Weight) -> WeightFormat:
    return WeightFormat(weight.scheme.name if weight.scheme else "", precision_of(weight))


def formats(weights: Iterable[tuple[str, WeightFormat]]) -> list[Json]:
    """Lists each format of a mixed checkpoint with its layers, the most common first.

    `weights` has the name and the format of every weight, quantized or not.
    """
    kinds: dict[_LayerKind, _BlocksByFormat] = defaultdict(lambda: defaultdict(set))
    counts: Counter[WeightFormat] = Counter()
    for name, format in weights:
        kind, block = _locate(name)
        kinds[kind][format].add(block)
        counts[format] += 1
    quantized_stacks = set()
    for (stack, _), blocks in kinds.items():
        if stack and any(format.scheme for format in blocks):
            quantized_stacks.add(stack)
    quantized_formats = [format for format in counts if format.scheme]
    entries = []
    for format in sorted(quantized_formats, key=lambda format: (-counts[format], format)):
        layers = _layers_in(format, kinds, name_stacks=len(quantized_stacks) > 1)
        entries.append({**format._asdict(), "tensors": counts[format], "layers": layers})
    return entries


def _locate(name: str) -> tuple[_LayerKind, int]:
    """Returns a weight's kind of layer, and the number of its block."""
    module = name.removesuffix(".weight")
    number = _BLOCK_NUMBER.search(module)
    if number is None:
        return ("", module), 0
    stack = module[: number.start()]
    within_block = _EXPERT_NUMBER.sub("*", module[number.end() :])
    return (stack, within_block), int(number[1])


def _layers_in(format: WeightFormat, kinds: Mapping[_LayerKind, _BlocksByFormat], name_stacks: bool) -> list[str]:
    """Names the kinds of layer that have a format, with their blocks' numbers where other blocks have another."""
    layers = []
    for (stack, module), blocks in sorted(kinds.items()):
        if format not in blocks:
            continue
        words = f"{stack}.*.{module}" if stack and name_stacks else module
        if len(blocks) > 1:
            noun = "layer" if len(blocks[format]) == 1 else "layers"
            words += f" in {noun} {_ranges(blocks[format])}"
        layers.append(words)
    if len(layers) > MOST_LAYERS:
        layers[MOST_LAYERS:] = [f"and {len(layers) - MOST_LAYERS:,} more"]
    return layers


def _ranges(numbers: Collection[int]) -> str:
    """Spells numbers as ranges, such as `0-3, 7`."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def is_mixed(summary: Json) -> bool:
    """Whether the checkpoint stores weights in more than one scheme or precision."""
    has_several = len(summary["schemes"]) > 1 or len(summary.get("precisions", ())) > 1
    return bool(summary["quantized_tensors"]) and has_several


def kv_cache_of(config: Json, tensor_names: Iterable[str] = ()) -> str | None:
    """Returns the format, such as fp8, in which the checkpoint has an engine keep keys and values, if it names one."""
    declared = declared_cache(quantization_of(config))
    if declared:
        return cache_format_name(declared)
    has_cache_scales = any(name.endswith(SCALE_ENDINGS) for name in tensor_names)
    return "fp8" if has_cache_scales else None


def schemes_in(parts: Iterable[StoredModel]) -> set[str]:
    """Returns every scheme that these models' values are stored in, or have been through."""
    schemes: set[str] = set()
    for part in parts:
        schemes.update(weight.scheme_name for weight in part.reading.weights.quantized)
        schemes.update(*part.history.values())
    return schemes


def stored_formats(parts: Collection[StoredModel], summary: Json, sources: Collection[StoredModel] = ()) -> Json:
    """Returns the summary's entries on the formats of a checkpoint that was read, and perhaps held to `sources`."""
    entries: Json = {}
    if is_mixed(summary):
        entries["formats"] = formats(_weight_formats(parts))
    for part in parts:
        loose_names = (tensor.name for tensor in part.reading.loose)
        reader = part.reading.reader
        declared = reader.cache_settings() if reader else None  # it may be in a side file
        kv_cache = cache_format_name(declared) if declared else kv_cache_of(part.checkpoint.config, loose_names)
        if kv_cache:
            entries["kv_cache"] = kv_cache
    source_schemes = schemes_in(sources)
    if source_schemes:
        entries["source_schemes"] = sorted(source_schemes)
    earlier_schemes = schemes_in(parts) - source_schemes - set(summary["schemes"])
    if earlier_schemes:
        entries["earlier_schemes"] = sorted(earlier_schemes)
    return entries


def _weight_formats(parts: Iterable[StoredModel]) -> Iterator[tuple[str, WeightFormat]]:
    for part in parts:
        for name, weight in part.reading.weights.items():
            yield name, format_of(weight)
