"""Builds every transformers architecture without weights, checks our roles against it, and writes the table.

python -m tools.tables.census
"""

import contextlib
import re
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from qconvert.models.census import BASE_MODEL, TABLE, Architecture, Trait, architectures, plain_name
from qconvert.models.layer_generalising import generalise
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import LINEAR_TO_LOADERS, OPTIONAL, Role
from tools.tiny_models import TASKS, model_class, tiny_config

# transformers takes these either way round, so saving does not show how their checkpoints lie.
STACKINGS = dict.fromkeys(("qwen3_vl_moe", "qwen3_vl_moe_text"), "transposed")
# CTRL replaces a buffer as it runs, which compressed-tensors' hooks undo. Zamba has one layer under several names.
NOT_PLAIN = {"ctrl", "zamba", "zamba2"}


@dataclass(frozen=True)
class Stored:
    """What becomes of a tensor of the checkpoint."""

    shape: tuple[int, ...]
    loaded_as: str
    linear: bool
    converter: str | None  # the pattern of the step that rearranges it


def build(model_type):
    """At full size if the default config builds, since small ones can lack whole kinds of layer."""
    with torch.device("meta"):
        with contextlib.suppress(Exception):
            config = transformers.CONFIG_MAPPING[model_type]()
            for section in (config, config.get_text_config()):
                for key in ("num_experts", "num_local_experts", "n_routed_experts"):
                    if isinstance(count := vars(section).get(key), int):
                        setattr(section, key, min(count, 8))
            return model_class(model_type)(config)
        return model_class(model_type)(tiny_config(model_type))


def stored_tensors(model):
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    transforms = get_model_conversion_mapping(model)
    renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
    converters = [step for step in transforms if isinstance(step, WeightConverter)]
    untied = {name: tensor for name, tensor in state.items() if name not in model.all_tied_weights_keys}
    found = {}
    for name, tensor in revert_weight_conversion(model, untied).items():
        loaded_as, converter = name, None
        if tensor.ndim > 1:
            loaded_as, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        loaded_as = loaded_as if loaded_as in state else name
        linear = isinstance(modules.get(loaded_as.removesuffix(".weight")), nn.Linear)
        found[name] = Stored(tuple(tensor.shape), loaded_as, linear, converter)
    return found


def mistakes(ours, stored):
    """Tensors that we would quantize though they are no linear layer's, or that we would forget to exclude."""
    for name, tensor in stored.items():
        role, linear = ours.role(name), tensor.linear or (tensor.converter and experts_of(name))
        if (role is Role.LINEAR or role in OPTIONAL) and not linear:
            yield f"{name} is taken for: {role.value}"
        elif tensor.linear and name.endswith(".weight") and role not in LINEAR_TO_LOADERS:
            yield f"{name} is a linear layer"


def reads_weights_at_load(model, quantized):
    for name, module in model.named_modules():
        module._is_hf_initialized = False
        if f"{name}.weight" in quantized:
            module._parameters.pop("weight", None)
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False


def rearrangements(model, ours, stored):
    """The traits that follow from steps which do more than rename, other than the merging of experts."""
    traits = set()
    for step in get_model_conversion_mapping(model):
        if not isinstance(step, WeightConverter) or "experts.*" in step.source_patterns[0]:
            continue
        taken = [name for name, tensor in stored.items() if tensor.converter in step.source_patterns]
        roles = {ours.role(name) for name in taken}
        by_rows = all(type(op).__name__ in ("Chunk", "Split", "Concatenate") for op in step.operations)
        if Role.LINEAR in roles:
            traits.add(Trait.SPLITS if by_rows and roles == {Role.LINEAR} else Trait.REFUSES)
        elif all(pattern.endswith(".weight") for pattern in step._original_source_patterns):
            # Such a step is made to collect scales too, which fails at once if it has several results.
            traits |= {Trait.REFUSES} if len(step.target_patterns) > 1 else {Trait.CONVERTS} if taken else set()
    return traits


def linear_layers(model, stored, base):
    """The name under which each linear layer is loaded, as `key`, or as `key>name` where the two differ."""
    inside = "" if type(model).__name__ == base else f"{model.base_model_prefix}."
    layers = {}
    for name, tensor in stored.items():
        if tensor.linear and name.endswith(".weight") and not experts_of(name):
            loaded = tensor.loaded_as.removesuffix(".weight")
            loaded = f"{BASE_MODEL}.{loaded.removeprefix(inside)}" if loaded.startswith(inside) else loaded
            layers[name.removesuffix(".weight")] = loaded, None
    for key, (name, _) in generalise(layers, model.base_model_prefix).items():
        yield key if name == plain_name(key) else f"{key}>{name}"


def expert_form(ours, stored):
    if ours.type in STACKINGS:
        return STACKINGS[ours.type]
    if stacks := [name for name in stored if ours.role(name) is Role.STACKED_EXPERTS]:
        return stacking.value if (stacking := ours.stacking(stacks[0])) else "stacked"
    merged = (name for name, tensor in stored.items() if tensor.converter and tensor.loaded_as.endswith("down_proj"))
    return next((name.split(".")[-2] for name in merged if experts_of(name)), "")


def tied_heads(model):
    modules = dict(model.named_modules(remove_duplicate=False))
    tied = (name.removesuffix(".weight") for name in model.all_tied_weights_keys)
    return tuple(name for name in tied if isinstance(modules.get(name), nn.Linear) and not re.search(r"\.\d", name))


def row(model, ours, stored):
    heads = ours.architecture.heads
    same_names = all(tensor.loaded_as == name for name, tensor in stored.items() if tensor.linear)
    causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")) and not hasattr(model.config, "text_config")
    quantized = {tensor.loaded_as for name, tensor in stored.items() if ours.role(name) is Role.LINEAR}
    init = reads_weights_at_load(model, quantized)
    rearranges = rearrangements(model, ours, stored)
    traits = {
        Trait.TIED: getattr(model.config, "tie_word_embeddings", False),
        Trait.DECODER: causal and ours.type not in NOT_PLAIN and same_names and not init and not rearranges,
        Trait.INIT: init,
        **dict.fromkeys(sorted(rearranges), True),
    }
    names = " ".join(trait for trait, present in traits.items() if present)
    generator = type(model).__name__ if heads else ""
    fields = (ours.type, names, model.base_model_prefix, generator, " ".join(heads), expert_form(ours, stored))
    base = MODEL_MAPPING_NAMES.get(ours.type, "")
    base = base if isinstance(base, str) else base[0]
    fields += (base, " ".join(linear_layers(model, stored, base)))
    return "\t".join(field or "-" for field in fields)


def main():
    transformers.logging.set_verbosity_error()
    lines = [f"# Written by tools/tables/census.py with transformers {transformers.__version__}."]
    lines.append("# model_type\ttraits\tprefix\tgenerator\theads\texperts\tbase class\tlinear layers")
    for model_type in sorted({name for task in TASKS for name in task}):
        try:
            model = build(model_type)
            stored = stored_tensors(model)
        except Exception as error:
            print(f"{model_type}: left out, as it does not build ({type(error).__name__})")
            continue
        # Judged by the rules for known types, and not by what an older table says.
        architectures()[model_type] = Architecture(prefix=model.base_model_prefix, heads=tied_heads(model))
        config = model.config.to_dict() | {"model_type": model_type}
        ours = Model(config, {name: tensor.shape for name, tensor in stored.items()})
        if found := list(mistakes(ours, stored)):
            print(f"{model_type}: {len(found)} mistakes, such as {found[0]}")
        lines.append(row(model, ours, stored))
    TABLE.write_text("\n".join(lines) + "\n")
    print(f"{len(lines) - 2} architectures")


if __name__ == "__main__":
    main()
