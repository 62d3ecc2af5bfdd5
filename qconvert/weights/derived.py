"""Weights that are derived from another one's record: under another name, in a batch, or the other way round."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from qconvert.io.header import Tensor
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Weight

# Unlike the classes' own constructors, these run no Python code.
_new_tensor = partial(tuple.__new__, Tensor)
_new_part = partial(tuple.__new__, Part)
_new_weight = partial(tuple.__new__, Weight)
_EXTRAS_INDEX = Weight._fields.index("extras")


def batched(weight: Weight, count: int) -> Weight:
    """Returns a batch of `count` matrices like this weight, whose parts each have one more axis in front."""
    batched_parts: dict[str, Any] = {}
    for field, part in weight._asdict().items():
        if isinstance(part, Part):
            tensor = part.tensor._replace(shape=(count, *part.tensor.shape))
            batched_parts[field] = Part(tensor, part.packing)
    return weight._replace(shape=(count, *weight.shape), **batched_parts)


def renamer(weight: Weight) -> Callable[[str], Weight]:
    """Returns a function that gives this weight under another name. Its tensors' names must start with its module's.

    The function is called for every expert of a model, so it fills in fields by index, which is faster than `_replace`.
    """
    module_length = len(weight.module)
    parts = []
    for index, part in enumerate(weight):
        if isinstance(part, Part):
            old_name, dtype, shape = part.tensor
            suffix = None if old_name == weight.name else old_name[module_length:]
            parts.append((index, suffix, dtype, shape, part.packing))

    def rename(name: str) -> Weight:
        module = name.removesuffix(".weight")
        fields: list[Any] = list(weight)
        fields[0] = name
        for index, suffix, dtype, shape, packing in parts:
            tensor = _new_tensor((name if suffix is None else module + suffix, dtype, shape))
            fields[index] = _new_part((tensor, packing))
        if weight.extras:
            extras = []
            for (old_name, dtype, shape), kind, content in weight.extras:
                renamed = _new_tensor((module + old_name[module_length:], dtype, shape))
                extras.append(Extra(renamed, kind, content))
            fields[_EXTRAS_INDEX] = tuple(extras)
        return _new_weight(fields)

    return rename


def oriented(weight: Weight, transposed: bool) -> Weight:
    """Returns the weight with the same stored tensors, and the matrix taken the given way round."""
    if weight.transposed == transposed:
        return weight
    scheme = weight.scheme
    has_narrow_codes = False
    if scheme is not None:
        has_narrow_codes = scheme.element.bits < 8 and not weight.data.packing.spread
        scheme = replace(scheme, block=scheme.block[::-1])
    return weight._replace(
        transposed=transposed,
        data=_transposed(weight.data, has_narrow_codes),
        scheme=scheme,
        scale=_transposed(weight.scale, is_narrow=False) if weight.scale else None,
        zero=_transposed(weight.zero, has_narrow_codes) if weight.zero else None,
        bias=_transposed(weight.bias, is_narrow=False) if weight.bias else None,
    )


def _transposed(part: Part, is_narrow: bool) -> Part:
    """Returns the same tensor as a part of the transposed matrix. `is_narrow` says that its fields share bytes."""
    packing = replace(part.packing, transposed=not part.packing.transposed)
    shares_words = is_narrow or part.tensor.dtype in ("I32", "U32")  # as packed 8-bit codes do too
    if shares_words:
        packing = replace(packing, across=not packing.across)
    return Part(part.tensor, packing)
