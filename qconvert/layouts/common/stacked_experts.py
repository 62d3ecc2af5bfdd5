"""Experts that stay stacked when they are quantized: each of a matrix's tensors gains an axis in front."""

import struct
from dataclasses import replace

from qconvert.io.header import Tensor
from qconvert.layouts.common.reader_and_writer import Catalog, misfit
from qconvert.weights.derived import batched
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Weight

_SHAPE_SUFFIX = ".weight_shape"
_BYTES_OF_SIDES = 16  # of a stored shape's rows and columns


def as_stack(matrix: Weight, experts: int, name: str) -> Weight:
    """Returns the stored weight of the dense stack `name`, from that of one of its matrices."""
    extras = tuple(_extra_of_stack(extra, experts, name) for extra in matrix.extras)
    return batched(matrix, experts)._replace(name=name, extras=extras)


def _extra_of_stack(extra: Extra, experts: int, name: str) -> Extra:
    """Returns a matrix's stored shape as the stack `name` stores it, and any other extra unchanged."""
    if extra.content is None or not extra.tensor.name.endswith(_SHAPE_SUFFIX):
        return extra
    if name.endswith(".weight"):  # a module of transformers', which wants the shape of the whole
        whole_shape = struct.pack("<q", experts) + extra.content
        return Extra(extra.tensor._replace(shape=(3,)), extra.kind, whole_shape)
    # vLLM wants each expert's shape.
    return Extra(extra.tensor._replace(shape=(experts, 2)), extra.kind, extra.content * experts)


def as_parameter(stack: Weight) -> Weight:
    """Returns the stack under torchao's names, which contain the parameter's: `_down_proj_qdata` for `down_proj`."""
    if stack.name.endswith(".weight"):
        return stack
    assert stack.scale
    parent, _, parameter = stack.name.rpartition(".")
    codes = stack.data.tensor._replace(name=f"{parent}._{parameter}_qdata")
    scales = stack.scale.tensor._replace(name=f"{parent}._{parameter}_scale")
    return stack._replace(data=Part(codes, stack.data.packing), scale=Part(scales))


def experts_by_module(catalog: Catalog, modules: list[str]) -> dict[str, int]:
    """Returns how many matrices each of these modules stacks, for those that stack any."""
    counts = {}
    for module in modules:
        codes = catalog.tensors.get(f"{module}.weight_packed") or catalog.tensors.get(f"{module}.weight")
        if codes and len(codes.shape) == 3:
            counts[module] = codes.shape[0]
    return counts


def as_matrices(catalog: Catalog, expert_counts: dict[str, int]) -> Catalog:
    """Returns the catalog as it would be if each of these stacks were one matrix, which a layout's reader knows."""
    tensors = dict(catalog.tensors)
    for name, tensor in catalog.tensors.items():
        module = name.rpartition(".")[0]
        if module not in expert_counts:
            continue
        if name.endswith(_SHAPE_SUFFIX):
            tensors[name] = Tensor(name, "I64", (2,))
        elif len(tensor.shape) > 1:
            tensors[name] = tensor._replace(shape=tensor.shape[1:])

    def read(name: str) -> bytes:
        content = catalog.read(name)
        if name.endswith(_SHAPE_SUFFIX):  # either form of a stack's shape ends with a matrix's
            return content[-_BYTES_OF_SIDES:].rjust(_BYTES_OF_SIDES, b"\0")
        return content

    return replace(catalog, tensors=tensors, read=read)


def require_stored(catalog: Catalog, stack: Weight) -> Weight:
    """Returns the stack if the files hold each of its tensors with just that dtype and shape, and raises otherwise."""
    for wanted in stack.tensors:
        stored = catalog.tensors[wanted.name]
        if stored != wanted:
            needed = f"{wanted.dtype} {list(wanted.shape)}"
            raise misfit(stored.name, f"it is {stored.dtype} {list(stored.shape)}, where its stack calls for {needed}")
    return stack
