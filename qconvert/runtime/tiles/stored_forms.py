"""How a weight's parts are stored, and whether kernels can read and write them with no help from NumPy."""

from collections.abc import Hashable

from qconvert.runtime.tiles.packed_rows import ROW_ALIGNMENT, Matrix, is_direct
from qconvert.schemes.formats import F32
from qconvert.weights.packing import PLAIN, SIGNED, Part
from qconvert.weights.weight import Slice, View, Weight, weights_in

GLOBAL_SCALE_BYTES = 4  # kernels take a global scale as one FP32 number


def is_single(part: Part) -> bool:
    """Whether the part holds one number, which then serves every matrix of a batch."""
    return all(size == 1 for size in part.tensor.shape)


def data_matrix(weight: Weight) -> Matrix:
    """Describes the weight's codes, or its values if it is unquantized."""
    format = weight.format
    assert format
    batch, rows, columns = weight.geometry
    return Matrix(weight.data, batch, rows, columns, format.bits, nibbles=format.bits == 4)


def grid_matrix(weight: Weight, part: Part, bits: int) -> Matrix:
    """Describes a part that has one field of `bits` bits for each block: scales, zero points or biases."""
    assert weight.scheme
    batch, rows, columns = weight.geometry
    grid_rows, grid_columns = weight.scheme.grid(rows, columns)
    return Matrix(part, 1 if is_single(part) else batch, grid_rows, grid_columns, bits)


def form_of(view: View) -> Hashable | None:
    """Returns a key that is equal for views that differ only in their names, and so can share a recorded program.

    It is None if a glance shows that the view cannot be replayed. Otherwise `plain_rows` decides that.
    """
    if isinstance(view, Weight):
        return _form_of_weight(view)
    if not isinstance(view, Slice) or view.step != 1:
        return None
    whole = _form_of_weight(view.weight)
    if whole is None:
        return None
    return whole, view.index, view.first, view.rows


def _form_of_weight(weight: Weight) -> Hashable | None:
    if weight.scale_divides or weight.groups or weight.transposed or weight.update or weight.lookup:
        return None
    form: list[Hashable] = [weight.shape, weight.scale is None, weight.global_divides]
    if scheme := weight.scheme:
        form.append((scheme.element, scheme.block, scheme.scale_format, scheme.affine, weight.zero is None))
    for part in weight.parts:
        if part.packing not in (PLAIN, SIGNED):
            return None
        form += (part.tensor.dtype, part.tensor.shape, part.packing.signed)
    return tuple(form)


def plain_rows(view: View) -> int:
    """Returns the number of rows on whose multiples tiles must start, for kernels to take them as they are stored.

    It is 0 if kernels cannot read and write this view's tiles by themselves.
    """
    weight = weights_in(view)[0]
    if weight.scheme is None:
        return int(is_direct(data_matrix(weight)))
    block_height = weight.scheme.block[0] or 1
    scale_format = weight.scale_format
    if not (weight.scale and scale_format and weight.is_regular and ROW_ALIGNMENT % block_height == 0):
        return 0
    if weight.global_scale and weight.global_scale.tensor.dtype != F32.dtype:
        return 0
    if isinstance(view, Slice) and view.first % block_height:
        return 0
    matrices = [data_matrix(weight), grid_matrix(weight, weight.scale, scale_format.bits)]
    if weight.bias:
        matrices.append(grid_matrix(weight, weight.bias, scale_format.bits))
    if weight.zero:
        matrices.append(grid_matrix(weight, weight.zero, weight.scheme.element.bits))
    return block_height if all(map(is_direct, matrices)) else 0
