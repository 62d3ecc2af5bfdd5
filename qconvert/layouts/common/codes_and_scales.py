"""What most layouts have in common: a tensor of codes in the weight's own shape, and a grid of scales beside it."""

import math
from collections.abc import Callable, Collection
from functools import cache, lru_cache

from qconvert.io.header import Tensor
from qconvert.layouts.common.lazy_model import model_of
from qconvert.layouts.common.reader_and_writer import EXPONENTS, FLOATS, FP8, Catalog, misfit
from qconvert.layouts.common.shape_arithmetic import round_up
from qconvert.schemes.formats import BY_DTYPE, E2M1, E8M0, INT8, Format
from qconvert.schemes.scheme import MXFP4, NVFP4, TENSOR, Block, Scheme
from qconvert.weights.derived import oriented
from qconvert.weights.packing import PLAIN, SIGNED, SWIZZLED, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Extra, Weight

FP4 = ("U8", "I8", "F4")  # the dtypes under which FP4 codes are stored
SCALES = (*FLOATS, *EXPONENTS)  # the dtypes of scales, but for NVFP4's
NVFP4_SCALES = ("F8_E4M3", "U8")
_SWIZZLED_TILE = (128, 4)  # rows and columns

# One record for each scheme, however many weights have it.
scheme_of = cache(Scheme)
_zero_bytes: Callable[[int], bytes] = lru_cache(maxsize=64)(bytes)


def batch_axes(weight: Weight) -> tuple[int, ...]:
    """Returns the axes in front of a stack's matrices, or none if the weight is one matrix."""
    return () if weight.geometry[0] == 1 else weight.shape[:-2]


def scale_shape(weight: Weight, scheme: Scheme) -> tuple[int, ...]:
    """Returns the shape of a weight's scales in this scheme: one grid for each of its matrices."""
    _, rows, columns = weight.geometry
    return batch_axes(weight) + scheme.grid(rows, columns)


def byte_codes(catalog: Catalog, name: str, dtypes: Collection[str] = FP8) -> Weight:
    """Returns the weight whose FP8 or int8 codes this tensor holds, as yet with no scale."""
    tensor = catalog.need(name, dtypes)
    if tensor.dtype == "I8":
        return Weight(name, tensor.shape, Part(tensor, SIGNED), scheme_of(INT8, TENSOR))
    return Weight(name, tensor.shape, Part(tensor), scheme_of(BY_DTYPE[tensor.dtype], TENSOR))


def narrow_codes(catalog: Catalog, name: str, element: Format = E2M1) -> Weight:
    """Returns the weight whose codes of under 8 bits this tensor packs along each row, as yet with no scale."""
    tensor = catalog.need(name, FP4 if element == E2M1 else ("U8",))
    item_bits = 4 if tensor.dtype == "F4" else 8  # only an F4 tensor's header counts the codes themselves
    if not tensor.shape or tensor.shape[-1] * item_bits % math.lcm(8, element.bits):
        raise misfit(name, f"its shape is {list(tensor.shape)}, so its rows are not whole bytes of whole codes")
    columns = tensor.shape[-1] * item_bits // element.bits
    return Weight(name, (*tensor.shape[:-1], columns), Part(tensor), scheme_of(element, TENSOR))


def oriented_as_dense_stack(catalog: Catalog, weight: Weight) -> Weight:
    """Returns stacked FP8 experts the way round that the architecture's dense ones lie, and other weights unchanged."""
    if len(weight.shape) != 3 or weight.data.tensor.dtype not in FP8:
        return weight
    parent = weight.name.rpartition(".")[0]
    stack_shapes = {}
    for projection in ("gate_up_proj", "down_proj"):
        stack = catalog.tensors.get(f"{parent}.{projection}")
        if stack:
            stack_shapes[stack.name] = stack.shape
    stacking = model_of(catalog.config, stack_shapes).stacking(weight.name)
    return oriented(weight, stacking.is_transposed) if stacking else weight


def as_conv1d_layer(linear: Weight) -> Weight:
    """Returns the weight of a Conv1D layer that is stored like a linear one. Its dense weight lies the other way."""
    return linear._replace(shape=linear.shape[::-1], transposed=True)


def with_scale(catalog: Catalog, weight: Weight, name: str, block: Block, dtypes: Collection[str] = SCALES) -> Weight:
    """Returns the weight with the named tensor as its scales, whose shape must fit the block.

    Scales that are bytes are exponents, and make blocks of 1 × 32 an MX scheme.
    """
    assert weight.scheme
    tensor = catalog.need(name, dtypes)
    is_mx = block == MXFP4.block and tensor.dtype in EXPONENTS
    scheme = scheme_of(weight.scheme.element, block, E8M0 if is_mx else None)
    if block == TENSOR and math.prod(tensor.shape) == 1:
        return weight._replace(scheme=scheme, scale=Part(tensor))
    _, rows, columns = weight.geometry
    grid_rows, grid_columns = scheme.grid(rows, columns)
    batch = batch_axes(weight)
    if not weight.transposed:
        scale = catalog.part(name, dtypes, (*batch, grid_rows, grid_columns))
    elif grid_columns == 1:  # the same bytes either way round, and stored both ways
        scale = catalog.part(name, dtypes, (*batch, grid_rows))
    else:
        scale = catalog.part(name, dtypes, (*batch, grid_columns, grid_rows), TRANSPOSED)
    return weight._replace(scheme=scheme, scale=scale)


def with_nvfp4_scales(catalog: Catalog, weight: Weight, name: str, global_name: str, divides: bool = False) -> Weight:
    """Returns the weight with NVFP4's block scales and its global scale, which multiplies unless it `divides`."""
    return weight._replace(
        scheme=NVFP4,
        scale=catalog.part(name, NVFP4_SCALES, scale_shape(weight, NVFP4)),
        global_scale=global_scale(catalog, weight, global_name),
        global_divides=divides,
    )


def global_scale(catalog: Catalog, weight: Weight, name: str) -> Part:
    """Returns the named tensor, which must hold one number for the whole weight or one for each of its matrices."""
    tensor = catalog.need(name, FLOATS)
    if not is_per_matrix(tensor, weight):
        raise misfit(name, f"its shape is {list(tensor.shape)}, where the layout calls for one number a matrix")
    return Part(tensor)


def is_per_matrix(scale: Tensor, weight: Weight) -> bool:
    """Returns whether a tensor has one number for the whole weight, or one for each of its matrices."""
    return math.prod(scale.shape) in (1, weight.geometry[0])


def swizzled_shape(grid: tuple[int, int]) -> tuple[int, int]:
    """Returns the shape of a grid of scales once it is padded to whole tiles of Blackwell's layout."""
    return round_up(grid[0], _SWIZZLED_TILE[0]), round_up(grid[1], _SWIZZLED_TILE[1])


def swizzled_scales(catalog: Catalog, weight: Weight, name: str, dtypes: Collection[str]) -> Part:
    """Returns the named tensor as swizzled scales. Tools give them various shapes, so only their size is checked."""
    assert weight.scheme
    tensor = catalog.need(name, dtypes)
    batch, rows, columns = weight.geometry
    shape = swizzled_shape(weight.scheme.grid(rows, columns))
    if tensor.nbytes != batch * math.prod(shape):
        raise misfit(name, f"its shape is {list(tensor.shape)}, where swizzled scales call for {list(shape)}")
    return Part(tensor, SWIZZLED)


def signed_bytes(element: Format) -> Packing:
    """Returns the packing of integers of any width that are stored one to an I8."""
    return Packing(signed=True, spread=element.bits < 8)


def constant_zeros(tensor: Tensor) -> Extra:
    """Returns an extra that must hold only zeros, such as the zero points that some tools give symmetric weights."""
    return Extra(tensor, "constant", _zero_bytes(tensor.nbytes))


def with_zero_point(catalog: Catalog, weight: Weight, name: str) -> Weight:
    """Returns the weight with the named tensor as its zero points, which has one I8 for each scale."""
    assert weight.scheme
    assert weight.scale
    element = weight.scheme.element
    zero = catalog.part(name, ("I8",), weight.scale.tensor.shape, signed_bytes(element))
    return weight._replace(scheme=scheme_of(element, weight.scheme.block, zero_point=True), zero=zero)


def has_input_scale(extras: Collection[Extra]) -> bool:
    """Returns whether a weight's companions include a scale for its inputs, which makes its activations static."""
    return any(extra.kind == "input_scale" for extra in extras)


def new_part(
    module: str, last_name: str, dtype: str | None, shape: tuple[int, ...] = (), packing: Packing = PLAIN
) -> Part:
    """Returns a part for a writer to store under a module's name."""
    assert dtype, "a format that has no dtype must be packed into another"
    return Part(Tensor(f"{module}.{last_name}", dtype, shape), packing)


def new_input_scale(module: str, last_name: str = "input_scale") -> Extra:
    """Returns the single F32 number that a writer stores as the scale of a module's inputs."""
    return Extra(Tensor(f"{module}.{last_name}", "F32", ()), "input_scale")
