"""What a built model shows of its architecture: where each tensor goes, and by which name the config finds its layer.

The model is built with no weights, so its size does not matter.
"""

import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from torch.nn import Module

from qconvert.probe.loader import Launch, Loader, NotLoadedError, Rule, Server
from qconvert.probe.loading import Loaded, Outline, built_models, hollow_tensors, load, unfilled

Json = dict[str, Any]

_OF_TENSORS = re.compile(r"weight(?!s_)|bias|gamma|beta|_scale|_blocks")  # no module's name meets such a rule
_USUAL = "float-quantized"
_FORMATS = (
    _USUAL,
    "int-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel"}
_GROUPS = {"all": {"targets": ["Linear", "re:.*lm_head"], "weights": _WEIGHTS}}
# Configs that exclude nothing, by compressed-tensors' format or else by layout. Models treat them differently.
_METHODS: dict[str, Json] = {
    **{name: {"quant_method": "compressed-tensors", "format": name, "config_groups": _GROUPS} for name in _FORMATS},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": []},
}


def survey(loader: Loader, launch: Launch, outline: Outline) -> Json:
    """Returns the survey of an unquantized checkpoint's `model`, of its `draft` model, or of both.

    Raises if the engine does not load it whole, since it then shows nothing.
    """
    surveys = {}
    with _watching(loader, launch, _USUAL) as (server, watch):
        for model, is_draft in built_models(server, launch, is_hollow=True):
            loaded = load(server, model, hollow_tensors(outline), is_draft)
            missing = unfilled(loaded, rounds_inputs=False)
            if missing:
                raise NotLoadedError(f"{missing[0]} is left unfilled")
            surveys["draft" if is_draft else "model"] = _survey_of(loaded, watch)
    for method in _METHODS.keys() - {_USUAL}:
        # It may be unable to build the model under this method, which the runs with weights then show.
        with suppress(Exception), _watching(loader, launch, method) as (server, watch):
            for model, is_draft in built_models(server, launch, is_hollow=True):
                surveys["draft" if is_draft else "model"]["quantized"][method] = watch.lookups_in(model)
    return surveys


class _Watch:
    """Has every layer built unquantized, and notes how each that would have been quantized was looked up."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.mappers: dict[int, list[Any]] = defaultdict(list)  # that each quantization config has applied
        self._lookups: dict[Module, tuple[str, list[str], list[Any]]] = {}
        self._configs: list[Any] = []  # kept alive, since `mappers` goes by their addresses

    def patch(self, kind: Any) -> Any:
        """Returns the patch of one class of quantization config."""
        choose = kind.get_quant_method
        rename = getattr(kind, self.loader.rename_method)

        def choosing(config: Any, layer: Module, prefix: str) -> Any:
            if not self.loader.is_quantizable(layer):
                return None
            if _would_quantize(choose, config, layer, prefix):
                aliases = (config.packed_modules_mapping or {}).get(prefix.rpartition(".")[2], ())
                self._lookups[layer] = prefix, list(aliases), list(self.mappers[id(config)])
            return self.loader.unquantized_method(layer)

        def renaming(config: Any, mapper: Any) -> None:
            self._configs.append(config)
            self.mappers[id(config)].append(mapper)
            rename(config, mapper)

        methods: Json = {"get_quant_method": choosing, self.loader.rename_method: renaming}
        return mock.patch.multiple(kind, **methods)

    def rules(self, mappers: list[Any]) -> list[Rule]:
        """Returns those of these mappers' rules that can change a module's name."""
        rules = [rule for mapper in mappers for rule in self.loader.rules_of(mapper)]
        return [rule for rule in rules if rule[0].startswith("longest") or not _OF_TENSORS.search(rule[1])]

    def mappers_in(self, model: Module) -> list[Any]:
        """Returns the mappers that the last layer to be built saw. Earlier ones saw the first few of them."""
        seen = (self._lookups[layer][2] for layer in model.modules() if layer in self._lookups)
        return max(seen, key=len, default=[])

    def lookups_in(self, model: Module) -> Json:
        """Returns, for each layer that would be quantized, its prefix, its aliases and how many rules it saw."""
        lookups = {}
        for name, layer in model.named_modules():
            if layer in self._lookups:
                prefix, aliases, mappers = self._lookups[layer]
                lookups[name] = prefix, aliases, len(self.rules(mappers))
            elif self.loader.is_quantizable(layer) and _is_quantizing(getattr(layer, "quant_method", None)):
                # The model's own kind of config has quantized it, without asking the one that is watched.
                prefix = getattr(layer, "layer_name", None) or getattr(layer, "prefix", name)
                lookups[name] = prefix, [], len(self.rules(self.mappers_in(model)))
        return lookups


def _would_quantize(choose: Any, config: Any, layer: Module, prefix: str) -> bool:
    try:
        method = choose(config, layer, prefix)
    except Exception:  # it tried to, and found no kernel
        return True
    return _is_quantizing(method)


def _is_quantizing(method: Any) -> bool:
    return method is not None and "Unquantized" not in type(method).__name__


@contextmanager
def _watching(loader: Loader, launch: Launch, method: str) -> Generator[tuple[Server, _Watch], None, None]:
    """Starts the engine on a copy of the checkpoint's config that has every layer quantized by a method."""
    watch = _Watch(loader)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for file in Path(launch.folder).iterdir():
            if file.name in ("config.json", "params.json"):
                config = json.loads(file.read_text()) | {"quantization_config": _METHODS[method]}
                (folder / file.name).write_text(json.dumps(config))
            elif file.suffix in (".py", ".json"):
                shutil.copy(file, folder)
            elif file.suffix == ".safetensors":  # its name may tell the format
                (folder / file.name).symlink_to(file.resolve())
        for kind in loader.config_classes():
            stack.enter_context(watch.patch(kind))
        yield stack.enter_context(loader.serving(replace(launch, folder=str(folder)))), watch


def _survey_of(loaded: Loaded, watch: _Watch) -> Json:
    model, flow, is_draft, _ = loaded
    lookups = watch.lookups_in(model)
    mappers = watch.mappers_in(model)
    names = {name.removesuffix(".weight") for name in flow.weights if name.endswith(".weight")}
    names = {name for name in names if ".experts." not in name or ".experts.0." in name}
    names |= {prefix for prefix, *_ in lookups.values()}
    return {
        "class": type(model).__name__,
        "is_draft": is_draft,
        "layers": _layers_of(loaded, watch.loader),
        "unused": sorted(name for name in flow.unread(model) if flow.weights[name].ndim > 1),
        "renames": watch.rules(mappers),
        # What the engine makes of some names, to which our reading of the rules is held.
        "renamed": {name: _renamed(name, mappers) for name in sorted(names) if not _OF_TENSORS.search(name)},
        "quantized": {"": lookups},
    }


def _renamed(name: str, mappers: list[Any]) -> str | None:
    """Returns a name after each of these mappers, or None if one drops it."""
    names = [name]
    for mapper in mappers:
        names = mapper.apply_list(names)
    return names[0] if names else None


def _layers_of(loaded: Loaded, loader: Loader) -> list[Json]:
    """Returns the facts of each layer that has taken a matrix."""
    model, flow, *_ = loaded
    layers = []
    for name, layer in model.named_modules():
        own = [held for key, held in layer.named_parameters(recurse=False) if "bias" not in key and held.ndim > 1]
        members = [member for held in own for member in flow.reaching(held) if flow.weights[member].ndim > 1]
        if not members:
            continue
        split = loader.split_of(layer)
        facts = {
            "module": name,
            "members": list(dict.fromkeys(members)),
            "class": type(layer).__name__,
            "split": split,
            "parts": len(getattr(layer, "output_partition_sizes", [0])),
            "projections": loader.projections_of(layer) if split == "experts" else [],
        }
        layers.append(facts)
    return layers
