"""What most layouts have in common: a tensor of codes in the weight's own shape, and a grid of scales beside it."""

import math
from collections.abc import Callable, Collection
from functools import cache, lru_cache

from qconvert.io.header import Tensor
from qconvert.layouts.common.interfaces import EXPONENTS, FLOATS, FP8, Catalog, misfit
from qconvert.schemes.formats import BY_DTYPE, E2M1, E4M3, E8M0, INT8, Format
from qconvert.schemes.scheme import MXFP4, NVFP4, TENSOR, Block, Scheme
from qconvert.weights.derived import oriented
from qconvert.weights.packing import PLAIN, SIGNED, SWIZZLED, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Extra, Weight

FP4 = ("U8", "I8", "F4")
SCALES = (*FLOATS, *EXPONENTS)
# One record for each scheme, however many weights have it.
scheme_of = cache(Scheme)
_zero_bytes: Callable[[int], bytes] = lru_cache(maxsize=64)(bytes)


def batch_axes(weight: Weight) -> tuple[int, ...]:
    return () if weight.geometry[0] == 1 else weight.shape[:-2]


def byte_codes(catalog: Catalog, name: str, dtypes: Collection[str] = FP8) -> Weight:
    """FP8 or int8 codes, as yet with no scale."""
    tensor = catalog.need(name, dtypes)
    if tensor.dtype == "I8":
        return Weight(name, tensor.shape, Part(tensor, SIGNED), scheme_of(INT8, TENSOR))
    return Weight(name, tensor.shape, Part(tensor), scheme_of(BY_DTYPE[tensor.dtype], TENSOR))


def narrow_codes(catalog: Catalog, name: str, element: Format = E2M1, packing: Packing = PLAIN) -> Weight:
    """Codes of under 8 bits, packed along each row. Only an F4 tensor's header counts the codes themselves."""
    tensor = catalog.need(name, FP4 if element == E2M1 else ("U8",))
    bits = tensor.shape[-1] * (4 if tensor.dtype == "F4" else 8) if tensor.shape else 1
    if bits % math.lcm(8, element.bits):
        raise misfit(name, f"its shape is {list(tensor.shape)}, so its rows are not whole bytes of whole codes")
    return Weight(name, (*tensor.shape[:-1], bits // element.bits), Part(tensor, packing), scheme_of(element, TENSOR))


def as_stacked(catalog: Catalog, weight: Weight) -> Weight:
    """Stacked FP8 experts lie as the architecture's dense ones do."""
    if len(weight.shape) != 3 or weight.data.tensor.dtype not in FP8:
        return weight
    from qconvert.models.model import Model  # rarely needed, and `inspect` has to start quickly

    parent = weight.name.rpartition(".")[0]
    stacks = (catalog.tensors.get(f"{parent}.{last}") for last in ("gate_up_proj", "down_proj"))
    stacking = Model(catalog.config, {stack.name: stack.shape for stack in stacks if stack}).stacking(weight.name)
    return oriented(weight, stacking.is_transposed) if stacking else weight


def with_scale(catalog: Catalog, weight: Weight, name: str, block: Block, dtypes: Collection[str] = SCALES) -> Weight:
    """Checks the scales against the block. Bytes are exponents, and make blocks of 1 × 32 an MX scheme."""
    assert weight.scheme
    tensor = catalog.need(name, dtypes)
    is_mx = block == MXFP4.block and tensor.dtype in EXPONENTS
    scheme = scheme_of(weight.scheme.element, block, E8M0 if is_mx else None)
    if block == TENSOR and math.prod(tensor.shape) == 1:
        return weight._replace(scheme=scheme, scale=Part(tensor))
    grid = scheme.grid(*weight.geometry[1:])
    if not weight.transposed:
        scale = catalog.part(name, dtypes, (*batch_axes(weight), *grid))
    elif grid[1] == 1:  # the same bytes either way round, and stored both ways
        scale = catalog.part(name, dtypes, (*batch_axes(weight), grid[0]))
    else:
        scale = catalog.part(name, dtypes, (*batch_axes(weight), *grid[::-1]), TRANSPOSED)
    return weight._replace(scheme=scheme, scale=scale)


def with_nvfp4_scales(catalog: Catalog, weight: Weight, name: str, global_name: str, divides: bool = False) -> Weight:
    scale = catalog.part(name, (str(E4M3.dtype), "U8"), (*batch_axes(weight), *NVFP4.grid(*weight.geometry[1:])))
    return weight._replace(
        scheme=NVFP4, scale=scale, global_scale=global_scale(catalog, weight, global_name), global_divides=divides
    )


def global_scale(catalog: Catalog, weight: Weight, name: str) -> Part:
    tensor = catalog.need(name, FLOATS)
    if math.prod(tensor.shape) not in (1, weight.geometry[0]):
        raise misfit(name, f"its shape is {list(tensor.shape)}, where the layout calls for one number a matrix")
    return Part(tensor)


def swizzled_shape(grid: tuple[int, int]) -> tuple[int, int]:
    return grid[0] + -grid[0] % 128, grid[1] + -grid[1] % 4


def swizzled_scales(catalog: Catalog, weight: Weight, name: str, dtypes: Collection[str]) -> Part:
    """Tools give these bytes various shapes, so only their count is checked."""
    assert weight.scheme
    tensor, (batch, rows, columns) = catalog.need(name, dtypes), weight.geometry
    shape = swizzled_shape(weight.scheme.grid(rows, columns))
    if tensor.nbytes != batch * math.prod(shape):
        raise misfit(name, f"its shape is {list(tensor.shape)}, where swizzled scales call for {list(shape)}")
    return Part(tensor, SWIZZLED)


def signed_bytes(element: Format) -> Packing:
    """Integers of any width, one to an I8."""
    return Packing(signed=True, spread=element.bits < 8)


def zeros(tensor: Tensor) -> Extra:
    """The zero points that some tools store for symmetric weights."""
    return Extra(tensor, "constant", _zero_bytes(tensor.nbytes))


def with_zero_point(catalog: Catalog, weight: Weight, name: str) -> Weight:
    """An I8 zero point for each scale."""
    assert weight.scheme
    assert weight.scale
    element, block = weight.scheme.element, weight.scheme.block
    zero = catalog.part(name, ("I8",), weight.scale.tensor.shape, signed_bytes(element))
    return weight._replace(scheme=scheme_of(element, block, zero_point=True), zero=zero)


def parts_of(module: str) -> Callable[..., Part]:
    """For writers: makes a part from its last name, dtype and shape."""

    def part(last: str, dtype: str, *shape: int, packing: Packing = PLAIN) -> Part:
        return Part(Tensor(f"{module}.{last}", dtype, shape), packing)

    return part
