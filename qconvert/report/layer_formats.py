"""A checkpoint's formats, for its summary: which layers have which scheme, its KV cache, and its earlier schemes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import quantization_of
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Weight, precision_of

MOST_LAYERS = 8  # kinds of layer that are named for one format
_BLOCK = re.compile(r"\.(\d{1,9})\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class WeightFormat(NamedTuple):
    scheme: str  # empty for a weight that is stored unquantized
    precision: str


def format_of(weight: Weight) -> WeightFormat:
    return WeightFormat(weight.scheme.name if weight.scheme else "", precision_of(weight))


def formats(weights: Iterable[tuple[str, WeightFormat]]) -> list[Json]:
    """Each format of a mixed checkpoint with its layers, the most common first. `weights` are all of them, by name."""
    blocks = defaultdict[tuple[str, str], dict[WeightFormat, set[int]]](lambda: defaultdict(set))
    counts = defaultdict[WeightFormat, int](int)
    for name, format in weights:
        stack, number, layer = _place(name)
        blocks[stack, layer][format].add(number)
        counts[format] += 1
    stacks = {stack for (stack, _), held in blocks.items() if stack and any(each.scheme for each in held)}
    entries = []
    for format in sorted((each for each in counts if each.scheme), key=lambda each: (-counts[each], each)):
        layers = []
        for (stack, layer), held in sorted(blocks.items()):
            if format not in held:
                continue
            words = f"{stack}.*.{layer}" if stack and len(stacks) > 1 else layer
            if len(held) > 1:
                words += f" in {'layer' if len(held[format]) == 1 else 'layers'} {_ranges(held[format])}"
            layers.append(words)
        if len(layers) > MOST_LAYERS:
            layers[MOST_LAYERS:] = [f"and {len(layers) - MOST_LAYERS:,} more"]
        entries.append({**format._asdict(), "tensors": counts[format], "layers": layers})
    return entries


def _place(name: str) -> tuple[str, int, str]:
    """A weight's stack of blocks, its block's number, and its module within the block, with `*` for any expert."""
    module = name.removesuffix(".weight")
    block = _BLOCK.search(module)
    if block is None:
        return "", 0, module
    return module[: block.start()], int(block[1]), _NUMBER.sub("*", module[block.end() :])


def _ranges(numbers: Collection[int]) -> str:
    """Such as `0-3, 7`."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def is_mixed(summary: Json) -> bool:
    return bool(summary["quantized_tensors"]) and max(len(summary["schemes"]), len(summary["precisions"])) > 1


def kv_cache_of(config: Json, tensor_names: Iterable[str] = ()) -> str | None:
    """The format in which the checkpoint has an engine keep keys and values, such as fp8."""
    quantization = quantization_of(config)
    scheme = quantization.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return f"{'int' if scheme.get('type') == 'int' else 'fp'}{scheme.get('num_bits', 8)}"
    if isinstance(algorithm := scheme or quantization.get("kv_cache_quant_algo"), str):
        return algorithm.lower()
    return "fp8" if any(name.endswith((".k_scale", ".kv_scale")) for name in tensor_names) else None


def schemes_in(parts: Iterable[StoredModel]) -> set[str]:
    """Every scheme that these models' values are stored in, or have been through."""
    schemes = set[str]()
    for part in parts:
        schemes.update(weight.scheme_name for weight in part.reading.weights.quantized)
        schemes.update(*part.history.values())
    return schemes


def stored_formats(parts: Collection[StoredModel], summary: Json, sources: Collection[StoredModel] = ()) -> Json:
    """The summary's entries for a checkpoint that has been read, and perhaps held against `sources`."""
    entries: Json = {}
    if is_mixed(summary):
        weights = (item for part in parts for item in part.reading.weights.items())
        entries["formats"] = formats((name, format_of(weight)) for name, weight in weights)
    for part in parts:
        if cache := kv_cache_of(part.checkpoint.config, (tensor.name for tensor in part.reading.loose)):
            entries["kv_cache"] = cache
    in_source = schemes_in(sources)
    if in_source:
        entries["source_schemes"] = sorted(in_source)
    if earlier := schemes_in(parts) - in_source - set(summary["schemes"]):
        entries["earlier_schemes"] = sorted(earlier)
    return entries
