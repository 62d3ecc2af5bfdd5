"""GPT-2's Conv1D layers, whose dense weight lies [inputs, outputs]. Each is quantized as a linear layer is.

Engines disagree on which of the stored tensors they expect transposed, and a square layer's shapes cannot tell. So the
quantization config names the form.
"""

from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum

from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import as_conv1d_layer
from qconvert.layouts.common.config_section import bad_config, setting
from qconvert.layouts.common.reader_and_writer import Catalog
from qconvert.schemes.scheme import ROW, TENSOR, Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Weight

CONFIG_KEY = "conv1d_transposed"
_CODES_IN_A_WORD = 4  # of 8 bits
_SHAPE_SUFFIX = ".weight_shape"


class Conv1dForm(StrEnum):
    """Which of a Conv1D layer's tensors are stored transposed."""

    WEIGHT = "weight"  # vLLM and mlx-lm transpose the tensor that is named `weight` as they load it, and no other
    ALL = "all"  # transformers decodes the tensors as they lie


def form_in(quantization: Json) -> Conv1dForm | None:
    """Returns the form that a quantization config names, if it names one."""
    name = setting(quantization, CONFIG_KEY, str)
    if name is None:
        return None
    if name not in list(Conv1dForm):
        raise bad_config(f'{CONFIG_KEY} is {name!r:.60}, where "weight" or "all" is needed')
    return Conv1dForm(name)


def has_conv1d(weights: Iterable[Weight]) -> bool:
    """Returns whether one of these quantized weights is a Conv1D layer's."""
    return any(weight.transposed and len(weight.shape) == 2 for weight in weights)


def decodes_transposed(scheme: Scheme) -> bool:
    """Returns whether a config's words for this scheme still fit when all the tensors are transposed."""
    height, width = scheme.block
    block_survives = scheme.block in (TENSOR, ROW) or height == width
    return block_survives and scheme.element.bits == 8 and not scheme.zero_point


def as_conv1d(linear: Weight, form: Conv1dForm) -> Weight:
    """Returns the stored weight of a Conv1D layer in this form, from that of the linear layer which does the same."""
    weight = as_conv1d_layer(linear)
    if _is_transposed(linear.data.tensor, form):
        is_packed_across = form is Conv1dForm.ALL and linear.data.tensor.dtype == "I32"
        packing = replace(linear.data.packing, transposed=True, across=is_packed_across)
        weight = weight._replace(data=Part(_transposed(linear.data.tensor, form), packing))
    if linear.scale and linear.scheme and _is_transposed(linear.scale.tensor, form):
        is_grid = None not in linear.scheme.block  # a single row or column has the same bytes either way round
        packing = replace(linear.scale.packing, transposed=is_grid)
        weight = weight._replace(scale=Part(_transposed(linear.scale.tensor, form), packing))
    if form is Conv1dForm.ALL:
        weight = weight._replace(extras=tuple(map(_with_sides_swapped, linear.extras)))
    return weight


def as_linear_layers(catalog: Catalog, modules: set[str], form: Conv1dForm) -> Catalog:
    """Returns the catalog as it would be if these Conv1D layers were linear ones, which a layout's reader knows."""
    tensors = dict(catalog.tensors)
    for name, tensor in catalog.tensors.items():
        module = name.rpartition(".")[0]
        if module in modules and _is_transposed(tensor, form):
            tensors[name] = _transposed(tensor, form)

    def read(name: str) -> bytes:
        content = catalog.read(name)
        if form is Conv1dForm.ALL and name.endswith(_SHAPE_SUFFIX):
            return _halves_swapped(content)
        return content

    return replace(catalog, tensors=tensors, read=read)


def _is_transposed(tensor: Tensor, form: Conv1dForm) -> bool:
    """Returns whether this form stores a Conv1D layer's tensor the other way round than a linear layer's."""
    return len(tensor.shape) == 2 and (form is Conv1dForm.ALL or tensor.name.endswith(".weight"))


def _transposed(tensor: Tensor, form: Conv1dForm) -> Tensor:
    """Returns the tensor with the shape that it has the other way round. Doing this twice gives the tensor back."""
    rows, columns = tensor.shape
    if form is Conv1dForm.ALL and tensor.dtype == "I32":  # transformers unpacks words along the stored last axis
        return tensor._replace(shape=(columns * _CODES_IN_A_WORD, rows // _CODES_IN_A_WORD))
    return tensor._replace(shape=(columns, rows))


def _with_sides_swapped(extra: Extra) -> Extra:
    """Returns a stored shape with its rows and columns swapped, and any other extra unchanged."""
    if extra.content and extra.tensor.name.endswith(_SHAPE_SUFFIX):
        return extra._replace(content=_halves_swapped(extra.content))
    return extra


def _halves_swapped(pair: bytes) -> bytes:
    half = len(pair) // 2
    return pair[half:] + pair[:half]
