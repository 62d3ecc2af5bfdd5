"""PEFT's `layer_replication`, which deepens the base by repeating some of its layers before LoRA is applied."""

import re
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import Adapter
from qconvert.io import limits
from qconvert.io.header import Tensor
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.adapter.lora_config import malformed
from qconvert.weights.weight import Weight, Weights

SETTING = "layer_replication"
_LAYER = re.compile(r"((?:\w+\.)?(?:layers|encoder\.layer)\.)(\d{1,9})(\..+)")
_DEPTH = "num_hidden_layers"
# Architectures whose layers differ by their number only as the config lists them.
_REPEATABLE = frozenset({"llama", "mistral", "qwen2", "qwen3", "gemma", "phi", "phi3", "bert", "mixtral"})


def replicated(source: StoredModel, adapter: Adapter) -> StoredModel:
    if not adapter.config.get(SETTING):
        return source
    checkpoint = source.checkpoint
    order = _order(source, adapter)
    weights = dict[str, Weight | Tensor]()
    overlay = dict(checkpoint.overlay)
    places = {number: [place for place, each in enumerate(order) if each == number] for number in set(order)}
    for name, held in source.reading.weights.stored.items():
        layer = _LAYER.fullmatch(name)
        if layer is None:
            weights[name] = held
            continue
        for place in places.get(int(layer[2]), ()):
            new = f"{layer[1]}{place}{layer[3]}"
            weights[new] = checkpoint.tensors[name]._replace(name=new)
            overlay[new] = checkpoint.extent(name)._replace(name=new, stored_as=name, digest=None)
    config = checkpoint.config | {_DEPTH: len(order)}
    if layer_types := checkpoint.config.get("layer_types"):
        config["layer_types"] = layer_types[:1] * len(order)
    return replace(
        source,
        checkpoint=replace(checkpoint, config=config, overlay=overlay),
        reading=replace(source.reading, weights=Weights(weights)),
        notes=[*source.notes, f"The adapter repeats layers of the base, so the output has {len(order):,}."],
    )


def _order(source: StoredModel, adapter: Adapter) -> list[int]:
    """Returns, for each layer of the trained model, the number of the base's layer that it repeats."""
    config = source.checkpoint.config
    ranges = adapter.config[SETTING]
    front = f"{adapter.label} sets {SETTING}"
    layer_types = config.get("layer_types") or []
    is_uniform = isinstance(layer_types, list) and all(each == layer_types[0] for each in layer_types)
    if source.model.type not in _REPEATABLE or not is_uniform or config.get("use_sliding_window"):
        raise InputError(
            f"{front}, which qconvert merges only into {', '.join(sorted(_REPEATABLE))}, where all layers are alike. "
            "Load it with PEFT, and save the model with a config that describes its layers."
        )
    if source.reading.reader:
        raise InputError(f"{front}, and the base is quantized. Run `qconvert dequantize` on the base first.")
    depth = source.model.count(_DEPTH) or 0
    if not isinstance(ranges, list):
        raise malformed(adapter, SETTING, ranges)
    order: list[int] = []
    for each in ranges:
        if not isinstance(each, list) or [type(end) for end in each] != [int, int]:
            raise malformed(adapter, SETTING, ranges)
        if not 0 <= each[0] < each[1] <= depth:
            raise InputError(
                f"{front} to the layers {each}, and the base has {depth}. Name the model it was trained on."
            )
        order += range(*each)
        if len(order) * len(source.model.shapes) > limits.TENSORS * depth:
            raise InputError(f"{front} so that the model passes the limit of {limits.TENSORS:,} tensors.")
    return order
