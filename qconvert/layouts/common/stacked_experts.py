"""Experts that stay stacked when they are quantized: each of a matrix's tensors gains an axis in front."""

import struct
from dataclasses import replace

from qconvert.io.header import Tensor
from qconvert.layouts.common.interfaces import Catalog, misfit
from qconvert.weights.derived import batched
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Weight

_SHAPE = ".weight_shape"
_BYTES_OF_SIDES = 16  # of a stored shape's rows and columns


def as_stack(matrix: Weight, experts: int, name: str) -> Weight:
    """The stored weight of the dense stack `name`, from that of one of its matrices."""
    extras = tuple(_extra_of_stack(extra, experts, name) for extra in matrix.extras)
    return batched(matrix, experts)._replace(name=name, extras=extras)


def as_parameter(stack: Weight) -> Weight:
    """The stack under torchao's names, which start with that of the parameter: `_down_proj_qdata` for `down_proj`."""
    if stack.name.endswith(".weight"):
        return stack
    assert stack.scale
    parent, _, parameter = stack.name.rpartition(".")
    data = Part(stack.data.tensor._replace(name=f"{parent}._{parameter}_qdata"), stack.data.packing)
    scale = Part(stack.scale.tensor._replace(name=f"{parent}._{parameter}_scale"))
    return stack._replace(data=data, scale=scale)


def _extra_of_stack(extra: Extra, experts: int, name: str) -> Extra:
    if extra.content is None or not extra.tensor.name.endswith(_SHAPE):
        return extra
    if name.endswith(".weight"):  # a module of transformers', which wants the shape of the whole
        return Extra(extra.tensor._replace(shape=(3,)), extra.kind, struct.pack("<q", experts) + extra.content)
    # vLLM wants each expert's.
    return Extra(extra.tensor._replace(shape=(experts, 2)), extra.kind, extra.content * experts)


def experts_by_module(catalog: Catalog, modules: list[str]) -> dict[str, int]:
    """How many matrices each of these modules stacks, for those that stack any."""
    found = {}
    for module in modules:
        codes = catalog.tensors.get(f"{module}.weight_packed") or catalog.tensors.get(f"{module}.weight")
        if codes and len(codes.shape) == 3:
            found[module] = codes.shape[0]
    return found


def as_matrices(catalog: Catalog, experts: dict[str, int]) -> Catalog:
    """The catalog as it would be if each of these stacks were one matrix, which is what a layout's reader knows."""
    tensors = dict(catalog.tensors)
    for name, tensor in catalog.tensors.items():
        count = experts.get(name.rpartition(".")[0])
        if count is None:
            continue
        if name.endswith(_SHAPE):
            tensors[name] = Tensor(name, "I64", (2,))
        elif len(tensor.shape) > 1:
            tensors[name] = tensor._replace(shape=tensor.shape[1:])

    def read(name: str) -> bytes:
        content = catalog.read(name)
        return content[-_BYTES_OF_SIDES:].rjust(_BYTES_OF_SIDES, b"\0") if name.endswith(_SHAPE) else content

    return replace(catalog, tensors=tensors, read=read)


def require_stored(catalog: Catalog, stack: Weight) -> Weight:
    """Returns the stack, if the files hold each of its tensors just as it has them."""
    for wanted in stack.tensors:
        held = catalog.tensors[wanted.name]
        if held != wanted:
            needed = f"{wanted.dtype} {list(wanted.shape)}"
            raise misfit(held.name, f"it is {held.dtype} {list(held.shape)}, where its stack calls for {needed}")
    return stack
