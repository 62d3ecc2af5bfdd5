"""Whether an adapter belongs on this source. It is refused only on evidence, since a base may be moved or renamed."""

import math
import os
import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.errors import QconvertError
from qconvert.inputs.adapter_folder import CONFIG
from qconvert.layouts.common.reader_and_writer import Hints
from qconvert.models.names import NUMBER, layer_in
from qconvert.models.roles import Role
from qconvert.plan.source import StoredModel, open_parts
from qconvert.plan.steps.adapter.draft import NAME_THE_BASE, Draft
from qconvert.plan.steps.adapter.lora_config import Lora

BASE_KEY = "base_model_name_or_path"
SAMPLE_BYTES = 1 << 15  # from the start of each weight that is compared
MOST_MATRICES = 16
MOST_DIFFERENCE = 0.005  # relative; a cast to BF16 gives 0.002
# Words of a Hub id that tell how a model is stored or who mirrors it, and not which model it is.
_WORD_OF_FORM = re.compile(r"meta|hf|unsloth|bnb|mlx|\dbit|awq|gptq|int\d|w\d+a\d+|(?:nv|mx)?fp\d+|bf16|dynamic")
_SIZE = re.compile(r"[\d.x]+[bm]")
_PRETRAINED = {"base", "pt"}


def refuse_other_base(draft: Draft, base: StoredModel, loras: Sequence[Lora]) -> None:
    """`base` is the source as it is stored, before the adapter repeats any of its layers."""
    config = draft.adapter.config
    if BASE_KEY in config:  # PEFT wrote the config, so its targets are the true ones
        _refuse_deeper_base(draft, loras)
    named = config.get(BASE_KEY)
    if isinstance(named, str) and (evidence := _evidence_against(base, named, config.get("revision"))):
        raise draft.misfit(
            f"it was trained on {named:.200}, {evidence}",
            f"{NAME_THE_BASE}, or set {BASE_KEY} in {CONFIG} to null if you mean to merge it into this one",
        )


def _refuse_deeper_base(draft: Draft, loras: Sequence[Lora]) -> None:
    """An adapter for every layer of a shallower model of the same width fits the first layers of this one."""
    config = draft.adapter.config
    targets = config.get("target_modules")
    if not isinstance(targets, list) or config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return
    plain_targets = tuple(f".{target}" for target in map(str, targets) if not NUMBER.search(target))
    numbers = defaultdict[tuple[str, str], set[int]](set)
    for lora in loras:
        if (layer := layer_in(lora.module)) and lora.module.endswith(plain_targets):
            numbers[layer.parent, layer.inner].add(layer.number)
    for (parent, inner), held in numbers.items():
        following = draft.lookup(f"{parent}.{len(held)}.{inner}.weight") or ""
        is_whole = max(held) == len(held) - 1
        if is_whole and following in draft.model.shapes and draft.model.role(following) is not Role.DRAFT:
            raise draft.misfit(
                f"it targets {inner} in every layer and has {len(held)}, but the model also has {following}",
                f"{NAME_THE_BASE}, or list its layers as layers_to_transform in {CONFIG} if you left the others out",
            )


def _evidence_against(source: StoredModel, named: str, revision: object) -> str | None:
    """Why the named base is another model than the source. Weights tell if it is on this machine, and else names."""
    folder = named if os.path.isdir(named) else _cached_folder(named, revision)
    try:
        sameness = _compare(source, open_parts(folder, None, Hints())[0]) if folder else {}
    except (QconvertError, OSError):  # it is not there whole, so it shows nothing
        sameness = {}
    for name, is_same in sameness.items():
        if not is_same:
            return f"whose {name} has other values"
    origin = source.checkpoint.origin
    if not sameness and origin.revision and is_hub_id(named) and are_relatives(named, origin.name):
        return "which is another model of the same family"
    return None


def are_relatives(first: str, second: str) -> bool:
    """Whether two Hub ids name different releases of one family, such as a base model and its chat model."""
    own, other = _words(first), _words(second)
    states_sizes = any(map(_SIZE.fullmatch, own)) and any(map(_SIZE.fullmatch, other))
    return states_sizes and own[0] == other[0] and set(own) != set(other)


def _words(hub_id: str) -> list[str]:
    words = re.split("[-_]", hub_id.partition("/")[2].lower())
    return ["base" if word in _PRETRAINED else word for word in words if not _WORD_OF_FORM.fullmatch(word)]


def _cached_folder(name: str, revision: object) -> str | None:
    if not is_hub_id(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision if isinstance(revision, str) else None)
    return os.path.dirname(config) if isinstance(config, str) else None


def _compare(source: StoredModel, named: StoredModel) -> dict[str, bool]:
    """For each weight that can be compared, whether the two models have the same values in it."""
    sameness = {}
    for name in _telling_weights(source, named):
        source_values = _sample(source, name)
        named_values = _sample(named, name)
        count = min(len(source_values), len(named_values))  # a wider dtype gives fewer
        if count:
            difference = math.dist(source_values[:count], named_values[:count])
            sameness[name] = not difference > MOST_DIFFERENCE * math.hypot(*named_values[:count])
    return sameness


def _telling_weights(source: StoredModel, named: StoredModel) -> list[str]:
    """The embeddings, which quantization spares, and some matrices, which show a fine-tune of the same base."""
    names = [name for name in source.model.embeddings if name in named.model.shapes]
    is_further_merged = set(source.reading.stamp.adapters) > set(named.reading.stamp.adapters)
    if source.is_quantized or named.is_quantized or is_further_merged:
        return names
    matrices = [
        name
        for name, shape in source.model.shapes.items()
        if len(shape) == 2 and named.model.shapes.get(name) == shape and layer_in(name)
    ]
    return names + sorted(matrices)[-MOST_MATRICES:]


def _sample(model: StoredModel, name: str) -> Sequence[float]:
    """The first values of a weight. There are none if it has ever been quantized."""
    weight = model.reading.weights[name]
    dtype = weight.data.tensor.dtype
    code = {"F16": "e", "BF16": "f", "F32": "f"}.get(dtype)
    if code is None or weight.scheme or name in model.history:
        return ()
    extent = model.checkpoint.extent(name)
    raw = bytearray(min(extent.size, SAMPLE_BYTES))
    with closing(model.checkpoint.origin.stream([[extent._replace(size=len(raw))]], None)) as stores:
        next(stores).read(name, 0, raw)
    if dtype == "BF16":  # it is the upper half of an FP32
        widened = bytearray(2 * len(raw))
        widened[2::4] = raw[0::2]
        widened[3::4] = raw[1::2]
        raw = widened
    count = len(raw) // struct.calcsize(code)
    return struct.unpack(f"<{count}{code}", raw)
