"""What a built vLLM model shows of its architecture: where each tensor goes, and by which name the config finds it."""

import contextlib
import copy
import re
from functools import reduce
from unittest import mock

from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry

from tools.conformance.vllm_probe import Control, configured, load

OF_TENSORS = re.compile(r"weight(?!s_)|bias|gamma|beta|_scale|_blocks")  # no module's name meets such a rule
BASE = "float-quantized"
FORMATS = (BASE, "int-quantized", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
EVERY_LAYER = {"targets": ["Linear", "re:.*lm_head"], "weights": {"num_bits": 8, "type": "float"}}
# Configs that exclude nothing, by compressed-tensors' format or else by layout. Models treat them differently.
METHODS = {
    **{
        format: {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": EVERY_LAYER}}
        for format in FORMATS
    },
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": []},
}


def classes():
    removed = registry._PREVIOUSLY_SUPPORTED_MODELS | registry._OOT_SUPPORTED_MODELS
    return {"supported": sorted(registry.ModelRegistry.get_supported_archs()), "removed": sorted(removed)}


def _rules(mapper):
    """A weights mapper as rows of kind, old and new, in the order in which they apply."""
    rules = [
        ("renaming", old.replace(".*.", r"\..*\."), each.target_patterns[0], getattr(each, "scope_prefix", None) or "")
        for each in mapper.orig_to_new_renaming
        for old in each.source_patterns
    ]
    rules += [("regex", old.pattern, new) for old, new in mapper.orig_to_new_regex.items()]
    for kind in ("substr", "prefix", "suffix"):
        rules += [(kind, old, new) for old, new in getattr(mapper, f"orig_to_new_{kind}").items()]
    return [rule for rule in rules if not OF_TENSORS.search(rule[1])]


def _split(layer):
    if isinstance(layer, RoutedExperts):
        return "experts"
    if isinstance(layer, linear.ReplicatedLinear) or getattr(layer, "disable_tp", False):
        return "whole"
    if isinstance(layer, linear.QKVParallelLinear):
        return "heads"
    return "inputs" if isinstance(layer, linear.RowParallelLinear) else "outputs"


def _first_row(weight, tensor):
    """Where in a fused weight this tensor starts."""
    fits = weight.ndim == 2 and tensor.ndim == 2 and weight.shape[1] == tensor.shape[1]
    found = (weight[:, :8] == tensor[0, :8]).all(1).nonzero() if fits else ()
    return int(found[0]) if len(found) else 0


@contextlib.contextmanager
def _watching(folder, method):
    """Has every layer built unquantized. Gives the config, how each layer that would have been quantized was looked
    up, and the mappers that the model applies to the config's names."""
    prefixes, mappers = {}, []
    with configured(folder, hf_overrides={"quantization_config": copy.deepcopy(METHODS[method])}) as config:
        kind = type(config.quant_config)
        choose, rename = kind.get_quant_method, kind.apply_vllm_mapper

        def choosing(self, layer, prefix):
            if not isinstance(layer, linear.LinearBase | RoutedExperts | ParallelLMHead):
                return None
            chosen = Exception
            with contextlib.suppress(Exception):  # it tried to, and found no kernel
                chosen = choose(self, layer, prefix)
            if chosen is not None and "Unquantized" not in type(chosen).__name__:
                aliases = self.packed_modules_mapping.get(prefix.rpartition(".")[2], ())
                prefixes[layer] = prefix, list(aliases), sum(len(_rules(mapper)) for mapper in mappers)
            return linear.UnquantizedLinearMethod() if isinstance(layer, linear.LinearBase) else None

        def renaming(self, mapper):
            mappers.append(mapper)
            rename(self, mapper)

        with mock.patch.multiple(kind, get_quant_method=choosing, apply_vllm_mapper=renaming):
            yield config, prefixes, mappers


def _quantized_under(folder, method):
    """How it looks up the modules that it would quantize, or None if it cannot build the model so."""
    with contextlib.suppress(Exception), _watching(folder, method) as (config, prefixes, _):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
        return {name: prefixes[layer] for name, layer in model.named_modules() if layer in prefixes}


def survey(folder):
    Control(folder, 1)  # a model that it does not load whole shows nothing
    with _watching(folder, BASE) as (config, prefixes, mappers):
        model, flow = load(config)
    layers = []
    for name, layer in model.named_modules():
        own = [held for key, held in layer.named_parameters(recurse=False) if "bias" not in key and held.ndim > 1]
        members = [member for held in own for member in flow.reaching(held) if flow.weights[member].ndim > 1]
        if members:
            keys = ("gate", "up", "down") if isinstance(layer, RoutedExperts) else ()
            layers.append(
                {
                    "module": name,
                    "members": sorted(dict.fromkeys(members), key=lambda each: _first_row(own[0], flow.weights[each])),
                    "class": type(layer).__name__,
                    "split": _split(layer),
                    "parts": len(getattr(layer, "output_partition_sizes", [0])),
                    "projections": [getattr(layer, f"ckpt_{key}_proj_name") for key in keys],
                }
            )
    names = {name.removesuffix(".weight") for name in flow.weights if name.endswith(".weight")}
    return {
        "layers": layers,
        "unused": sorted(name for name in flow.unread if flow.weights[name].ndim > 1),
        "renames": [rule for mapper in mappers for rule in _rules(mapper)],
        "renamed": {
            name: reduce(lambda name, mapper: mapper.map_name(name), mappers, name)
            for name in sorted(names | {prefix for prefix, *_ in prefixes.values()})
            if not OF_TENSORS.search(name)
        },
        "quantized": {"" if method == BASE else method: _quantized_under(folder, method) for method in METHODS},
    }
