"""Finding the matrices whose outputs are added to the residual stream: to which tokens, and times what factor.

The factor is 1 in most models, a constant in some, such as Granite, and for an expert its router's weight. One backward
pass tells them all, whatever the architecture. The gradient that it starts from spells each token's number in its
signs, so a row that is only scaled and added gets back that token's signs, times its factor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.layer_graph import LayerGraph
from qconvert.inference.recording import MatrixKey

# So many channels of a gradient are compared with what a plain sum would give, to within this share.
_CHECKED_CHANNELS = 64
_TOLERANCE = 1e-3


class Write(NamedTuple):
    """Where each row of a tensor ends up in a layer's output."""

    tokens: Tensor  # the number of the token that it is added to
    factors: Tensor  # a column of what it is first multiplied by


class Writes(NamedTuple):
    """What a layer's output is a sum of, for one batch."""

    residual: Write | None  # the layer's input; None if the layer has no plain residual stream, and then no writers
    by_matrix: dict[MatrixKey, Write]


def residual_writes(graph: LayerGraph) -> Writes:
    """Returns the terms of the layer's output, as far as they are its input or a matrix's outputs."""
    hidden = graph.output.hidden
    signs = _token_signs(hidden)
    if signs is None:
        return Writes(None, {})
    try:
        gradients = graph.backward(signs, stop_at_products=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the model's code was not written for gradients
        return Writes(None, {})
    residual = None if gradients.at_input is None else _write_of(gradients.at_input.flatten(0, -2), signs)
    if residual is None:
        return Writes(None, {})
    by_matrix: dict[MatrixKey, Write] = {}
    for key, _, rows in gradients.matrices:
        write = _write_of(rows, signs)
        if write is not None:
            by_matrix.setdefault(key, write)
    return Writes(residual, by_matrix)


def _token_signs(hidden: Tensor) -> Tensor | None:
    """Returns a row for each token: a 1, then −1 for each bit that is set in its number, then more 1s.

    None means that the hidden states are too narrow for that.
    """
    signs = torch.ones_like(hidden, memory_format=torch.contiguous_format).flatten(0, -2)
    bit_values = _bit_values(signs)
    if len(bit_values) >= signs.shape[1]:
        return None
    numbers = torch.arange(len(signs), device=signs.device)[:, None]
    signs[:, 1 : len(bit_values) + 1] = torch.where(numbers & bit_values != 0, -1, 1)
    return signs


def _bit_values(signs: Tensor) -> Tensor:
    return 1 << torch.arange(len(signs).bit_length(), device=signs.device)


def _write_of(gradients: Tensor, signs: Tensor) -> Write | None:
    """Returns the write that would get these gradients back, or None if none would."""
    if gradients.shape[1] != signs.shape[1]:
        return None
    checked = gradients[:, :_CHECKED_CHANNELS].float()
    factors = checked[:, :1].clone()
    bit_values = _bit_values(signs)
    is_set = checked[:, 1 : len(bit_values) + 1] * factors.sign() < 0
    tokens = (is_set * bit_values).sum(1).clamp(max=len(signs) - 1)
    expected = signs[tokens, :_CHECKED_CHANNELS] * factors
    is_plain = ((checked - expected).abs() <= _TOLERANCE * factors.abs()).all()
    return Write(tokens, factors) if is_plain and factors.any() else None
