"""Whether a checkpoint that mlx-lm saved still has transformers' tensors, apart from its stacks of experts."""

import re

from qconvert.models.expected import common_name, expected_of
from qconvert.models.model import Model
from qconvert.models.stacks import MLX_STACK

_INDEX = re.compile(r"\{\w+\}|\*|(?<=\.)\d+(?=\.)")  # a layer's or an expert's number, or a place for one


def is_rearranged(model: Model) -> bool:
    """Whether mlx-lm has renamed, altered or dropped tensors.

    The table says so for the architectures that have been run. Of the others, only a plain language model whose
    tensors all have transformers' names is taken to be unchanged: mlx-lm drops towers, and turns convolutions.
    """
    if model.mlx is not None:
        return model.mlx.rearranges
    shapes = {
        name: shape for name, shape in model.shapes.items() if not (len(shape) == 3 and MLX_STACK.fullmatch(name))
    }
    if "text_config" in model.config or any(len(shape) not in (1, 2) for shape in shapes.values()):
        return True
    if any(model.is_conv1d(name.removesuffix(".weight")) for name in shapes):
        return True
    expected = expected_of(model.type) if model.architecture else None
    if expected is None:
        return False

    def pattern(name: str) -> str:
        return _INDEX.sub("#", common_name(name, expected.prefix))

    known = {pattern(form.name) for rule in expected.rules for form in (rule.loaded, *rule.saved)}
    return not known.issuperset(map(pattern, shapes))
