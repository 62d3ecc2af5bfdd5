"""What compressed-tensors' config groups say of activations: the inputs of layers, and attention's states."""

from collections.abc import Iterable
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.activation_settings import parse_activations
from qconvert.layouts.common.config_section import names_setting, setting
from qconvert.layouts.common.input_rounding import Rounding, inexpressible, static_rounding
from qconvert.layouts.common.patterns import BY_CLASS, Targets
from qconvert.weights.weight import Weight

_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")
_CACHED_PROJECTIONS = ("k_proj", "v_proj")


class ActivationGroup(NamedTuple):
    """An entry of `config_groups` that rounds activations and leaves weights alone."""

    targets: Targets
    inputs: Json
    outputs: Json

    @property
    def targets_attention_class(self) -> bool:
        return any(name.endswith("Attention") for name in self.targets.classes)


def parse_activation_groups(config: Json) -> list[ActivationGroup]:
    """Returns the groups that quantize no weights. It raises if one names a class that we cannot find by name."""
    groups = []
    entries = setting(config, "config_groups", dict, {})
    for key in entries:
        section = setting(entries, key, dict, {})
        inputs = setting(section, "input_activations", dict, {})
        outputs = setting(section, "output_activations", dict, {})
        if section.get("weights") or not (inputs or outputs):
            continue
        targets = Targets(names_setting(section, "targets"))
        for name in targets.classes:
            is_class = name[:1].isupper()
            if is_class and name != "Linear" and not (name.endswith("Attention") and not outputs):
                raise inexpressible(f"{name:.60}", f"the activations that the config group {key:.60} rounds")
        groups.append(ActivationGroup(targets, inputs, outputs))
    return groups


def rounding_of(weight: Weight, inputs: Json, outputs: Json, config: Json, is_mx: bool = False) -> Rounding | None:
    """Returns the rounding of a layer's inputs, from its group's `input_activations` and `output_activations`."""
    # Older releases described the KV cache a second time, as these projections' outputs.
    outputs_are_cache = config.get("kv_cache_scheme") and weight.module.endswith(_CACHED_PROJECTIONS)
    if outputs and not outputs_are_cache:
        raise inexpressible(weight.module, "output_activations")
    if not inputs:
        return None
    scheme, is_static = parse_activations(inputs, weight.module, "input_activations", is_mx)
    return static_rounding(weight, scheme) if is_static else Rounding(scheme, is_static=False)


def attention_settings(groups: list[ActivationGroup], tensor_names: Iterable[str]) -> Json | None:
    """Returns the settings of the groups that target attention modules, whose inputs are queries, keys and values."""
    if not groups:
        return None
    modules = set()
    for name in tensor_names:
        parent = name.rsplit(".", 2)[0]
        if parent.rpartition(".")[2] in _ATTENTION_NAMES:
            modules.add(parent)
    found = None
    for group in groups:
        missed = sorted(module for module in modules if group.targets.rank(module) <= BY_CLASS)
        if not group.targets_attention_class:
            if len(missed) == len(modules):
                continue
            if missed and group.inputs.get("dynamic"):  # static ones show by their scales which modules they cover
                raise inexpressible(missed[0], "a config group that rounds the states of only some attention modules")
        if group.outputs or (found and found != group.inputs):
            raise inexpressible("Attention", "config groups that round its outputs, or its inputs in several ways")
        found = group.inputs
    return found
