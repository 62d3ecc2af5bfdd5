"""GPTQ for the output head, or for the embedding that stands for it, once all decoder layers are done."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.base import QuantizedTile
from qconvert.backends.reference import as_tile
from qconvert.inference.layer_calls import require_finite
from qconvert.inference.layered_model import LayeredModel
from qconvert.methods.gptq.least_squares import Moments
from qconvert.methods.gptq.solver import compensate
from qconvert.plan.operations import Operation, Quantize
from qconvert.runtime.chosen_codes import Chosen
from qconvert.weights.weight import Weight

# The head is solved in bands of so many values. Its rows are independent, and each is held once for every candidate.
BAND_VALUES = 1 << 21
# A tied matrix is also looked up by token, where every column counts alike. So each has this share of the mean input.
TIED_SHARE = 0.05


def head_operation(model: LayeredModel, operations: Sequence[Operation]) -> Quantize | None:
    """Returns the operation that quantizes the head, if GPTQ can do it.

    That takes a scheme whose blocks lie within a row, under no shared scale.
    """
    head = model.model.get_output_embeddings()
    if head is None:
        return None
    head_parameter = f"{model.name_of(head)}.weight"
    tied_parameter = model.model.all_tied_weights_keys.get(head_parameter, head_parameter)
    for operation in operations:
        if not isinstance(operation, Quantize) or not isinstance(operation.source, Weight):
            continue
        if model.parameter_of.get(operation.source.name) in (head_parameter, tied_parameter):
            scheme = operation.scheme
            return operation if scheme.block[0] == 1 and not scheme.shares_scale else None
    return None


def compensate_head(model: LayeredModel, operation: Quantize, inputs: Sequence[Tensor]) -> Chosen:
    """Returns the head's codes, given its inputs for each batch in the quantized model."""
    source = operation.source
    assert isinstance(source, Weight)
    columns = source.geometry[2]
    token_rows = [batch.flatten(0, -2) for batch in inputs]
    hessian = torch.zeros(columns, columns, device=model.device)
    for rows in token_rows:
        hessian.addmm_(rows.T.float(), rows.float())
    require_finite(operation.target.module, "inputs' squares", [hessian])
    if model.source.model.is_tied:
        hessian.diagonal().add_(TIED_SHARE * hessian.diagonal().mean())
    # The head is fitted to its own outputs alone, so nothing pulls it away from the source.
    moments = Moments(hessian, pull=hessian.new_zeros(1), tokens=sum(map(len, token_rows)))

    with model.store([source]) as store:
        weight = model.read(store, [source])[source.name]
    band_rows = max(BAND_VALUES // columns, columns)
    tiles = []
    for band in weight.split(band_rows):
        tiles.append(_quantize_band(band, moments, operation))
    return Chosen({(operation.target.name, 0): _joined(tiles)})


def _quantize_band(band: Tensor, moments: Moments, operation: Quantize) -> QuantizedTile:
    (rounded,) = compensate([band.float()], moments, operation.rounder, shared=None)
    return as_tile(rounded.grid, rounded.scales, rounded.zeros, operation.rounder.scaling)


def _joined(tiles: Sequence[QuantizedTile]) -> QuantizedTile:
    """Returns one tile that has the rows of all these, in order."""
    all_scales = [tile.scales for tile in tiles]
    first = all_scales[0]
    values = replace(first.values, bits=np.concatenate([scales.values.bits for scales in all_scales]))
    zeros = None
    if first.zeros is not None:
        zeros = np.concatenate([scales.zeros for scales in all_scales])
    biases = None
    if first.biases:
        bias_bits = [scales.biases.bits for scales in all_scales if scales.biases]
        biases = replace(first.biases, bits=np.concatenate(bias_bits))
    codes = np.concatenate([tile.codes for tile in tiles])
    return replace(tiles[0], codes=codes, scales=replace(first, values=values, zeros=zeros, biases=biases))
