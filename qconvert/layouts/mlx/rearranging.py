"""Checkpoints that mlx-lm saved: whether they still have transformers' tensors, and under which names."""

import re
from collections.abc import Container, Mapping

from qconvert.layouts.mlx.names import Treatment, loaded_tensor, mlx_model
from qconvert.models.expected import common_name, expected_of
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import SWITCH_STACK, Stacking, experts_in_stack
from qconvert.weights.weight import Weight

_INDEX = re.compile(r"\{\w+\}|\*|(?<=\.)\d+(?=\.)")  # a layer's or an expert's number, or a place for one


def is_rearranged(model: Model) -> bool:
    """Whether mlx-lm has renamed, altered or dropped tensors, other than by stacking experts.

    The table says so for the architectures that have been run. Of the others, only a plain language model whose
    tensors all have transformers' names is taken to be unchanged: mlx-lm drops towers, and turns convolutions.
    """
    architecture = mlx_model(model.type)
    if architecture is not None:
        return architecture.rearranges
    shapes = {name: shape for name, shape in model.shapes.items() if not _is_expert_stack(name, shape)}
    if "text_config" in model.config or any(len(shape) not in (1, 2) for shape in shapes.values()):
        return True
    if any(model.is_conv1d(name.removesuffix(".weight")) for name in shapes):
        return True
    expected = expected_of(model.type) if model.architecture else None
    if expected is None:
        return False

    def pattern(name: str) -> str:
        return _INDEX.sub("#", common_name(name, expected.prefix))

    known: set[str] = set()
    for rule in expected.rules:
        known.update(pattern(form.name) for form in (rule.loaded, *rule.saved))
    return not known.issuperset(map(pattern, shapes))


def _is_expert_stack(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and SWITCH_STACK.fullmatch(name) is not None


def converted_weights(
    weights: Mapping[str, Weight], model: Model, stored_names: Container[str], is_renamed: bool
) -> dict[str, Weight]:
    """Returns the weights of an original model that its conversion for mlx-lm should have, by their names there.

    `stored_names` are those that the conversion has, and `is_renamed` says whether mlx-lm has rearranged it.
    """
    converted = {}
    for name, weight in weights.items():
        if model.role(name) is Role.TIED_HEAD and name not in stored_names:
            continue
        new_name = _saved_name(model, name) if is_renamed else name
        if new_name is not None:
            converted[new_name] = weight
    return converted


def _saved_name(model: Model, name: str) -> str | None:
    """Returns the name under which a tensor is compared with what mlx-lm saved. None if it is altered or dropped."""
    loaded = loaded_tensor(model, name)
    if loaded is None:
        return name
    if loaded.treatment in (Treatment.QUANTIZABLE, Treatment.KEPT):
        return loaded.name
    if loaded.treatment is not Treatment.STACKED:
        return None
    if model.stacking(name) is Stacking.GRANITE:
        return name
    old_experts = experts_of(name) or experts_in_stack(name)
    new_experts = experts_in_stack(f"{loaded.name}.up_proj.weight")
    return new_experts + name.removeprefix(old_experts)
