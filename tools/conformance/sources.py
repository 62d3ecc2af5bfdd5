"""The unquantized models of the conformance run: one small checkpoint for each model class."""

import dataclasses
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from qconvert.probe.loading import DTYPES
from tools.conformance.headers import file_names, write_config
from tools.conformance.released import as_released
from tools.conformance.settings import SIZES, SPECIAL, TOWER_SIZES, is_tower

LARGEST = 40_000_000  # parameters; a larger model has a size that the settings do not reach
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "depth")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # the class that its config names, then any variant after a "+"
    changes: dict = dataclasses.field(default_factory=dict)
    built_as: str = ""  # transformers' class, if that has another name
    is_derived: bool = False  # its tensors are worked back from vLLM's model, and `changes` is a config of makers.py
    base: str = ""  # the source to which it adds draft layers

    @property
    def model_class(self):
        return self.built_as or self.name.partition("+")[0]


def _one_of_each_layer(default, names):
    """Settings that keep one layer of each kind, for configs that describe their layers in lists."""
    depth = next((key for key in DEPTHS if key in names and isinstance(vars(default).get(key), int)), None)
    count = depth and getattr(default, depth)
    lists = {key: value for key in names if isinstance(value := vars(default).get(key), list | tuple)}
    lists = {key: value for key, value in lists.items() if len(value) == count and count > 4}
    if not lists:
        return {}
    kinds = [tuple(values[layer] for values in lists.values() if isinstance(values[0], str)) for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    return {depth: len(kept), **{key: [values[layer] for layer in kept] for key, values in lists.items()}}


def _settings(default, sizes, changes):
    names = [field.name for field in dataclasses.fields(default)]
    scalars = (name for name in names if not isinstance(vars(default).get(name), list | tuple | dict))
    settings = {name: sizes[name] for name in scalars if name in sizes} | _one_of_each_layer(default, names)
    settings |= SPECIAL.get(default.model_type, {}) | changes
    for key in type(default).sub_configs:
        own, inner = dict(settings.get(key, {})), getattr(default, key, None)
        inner = transformers.CONFIG_MAPPING[own.pop("model_type")]() if "model_type" in own else inner
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[key] = _settings(inner, TOWER_SIZES if is_tower(key) else sizes, own)
            settings[key] |= {"model_type": inner.model_type} if inner.model_type else {}
    return settings


def small_model(class_name, changes):
    kind = getattr(transformers, class_name)
    config = kind.config_class(**_settings(kind.config_class(), SIZES, changes))
    with torch.device("meta"):
        sizes = {name: parameter.numel() for name, parameter in kind(config).named_parameters()}
    if sum(sizes.values()) > LARGEST:
        raise ValueError(f"It has {sum(sizes.values()):,} parameters, {max(sizes, key=sizes.get)} the most.")
    torch.manual_seed(0)
    return kind(config).to(torch.bfloat16)


def vary(tensors):
    """Give each matrix, and each row, a size of its own, so that a scale in the wrong place shows."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.ndim in (2, 3) and min(tensor.shape[-2:]) >= 16:
            gains = torch.rand((*tensor.shape[:-1], 1), generator=random) + 0.5
            gains *= 2 ** (torch.rand((*tensor.shape[:-2], 1, 1), generator=random) * 1.5 - 1)
            tensors[name] = (torch.randn(tensor.shape, generator=random) * gains * 0.04).to(tensor.dtype)
    return tensors


def save_source(source, folder):
    small_model(source.model_class, source.changes).save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    shutil.rmtree(folder)
    tensors, config = as_released(source.name, tensors, config)
    weights_file, config_file = file_names(config)
    folder.mkdir()
    save_file(vary(tensors), folder / weights_file, {"format": "pt"})
    (folder / config_file).write_text(json.dumps(config))


def save_random(outline, folder):
    """Saves a source that has this outline, and seeded values."""
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for name, (stored, shape) in outline["tensors"].items():
        dtype = getattr(torch, DTYPES[stored])
        values = torch.rand(shape, generator=random) + 0.5 if dtype.is_floating_point else torch.zeros(shape)
        tensors[name] = values.to(dtype)
    folder.mkdir()
    save_file(vary(tensors), folder / "model.safetensors", {"format": "pt"})
    write_config(outline["config"], folder)
