"""GPTQ for the output head, or for the embedding that stands for it, once all decoder layers are done."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.reference import as_tile
from qconvert.inference.layered_model import Carried, LayeredModel, Stop, require_finite
from qconvert.methods.gptq import solver
from qconvert.plan.operations import Operation, Quantize
from qconvert.runtime.chosen_codes import Chosen
from qconvert.weights.weight import Weight

BAND_VALUES = 1 << 21  # rows are independent, and each is held once for every candidate scale
# A tied matrix is also looked up by token, where every column counts alike. So each has this share of the mean input.
TIED_SHARE = 0.05


def head_operation(model: LayeredModel, operations: Sequence[Operation]) -> Quantize | None:
    """Only in a scheme whose blocks lie within a row, under no shared scale."""
    if (head := model.model.get_output_embeddings()) is None:
        return None
    own = f"{model.name_of(head)}.weight"
    names = {own, model.model.all_tied_weights_keys.get(own)}
    for op in operations:
        if (
            isinstance(op, Quantize)
            and isinstance(op.source, Weight)
            and model.parameter_of.get(op.source.name) in names - {None}
        ):
            return op if op.scheme.block[0] == 1 and not op.scheme.shares_scale else None
    return None


def compensate_head(model: LayeredModel, op: Quantize, batches: Sequence[Tensor], carried: Sequence[Carried]) -> Chosen:
    """`carried` is what the last layer of the quantized model gave."""
    assert isinstance(op.source, Weight)
    columns = op.source.geometry[2]
    hessian = torch.zeros(columns, columns, device=model.device)

    def see(_: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2).float()
        hessian.addmm_(x.T, x)
        raise Stop

    with model.model.get_output_embeddings().register_forward_pre_hook(see):
        model.calls(len(model.layers), batches, carried)
    require_finite(op.target.module, "inputs' squares", [hessian])
    if model.source.model.is_tied:
        hessian.diagonal().add_(TIED_SHARE * hessian.diagonal().mean())
    with model.store([op.source]) as store:
        weight = model.read(store, [op.source])[op.source.name]
    tiles, tokens = [], sum(map(Tensor.numel, batches))
    for band in weight.split(max(BAND_VALUES // columns, columns)):
        moments = solver.Moments(hessian, hessian.new_zeros(1), tokens)
        tiles.append(as_tile(*solver.compensate([band.float()], moments, op.rounder, None)[0], op.rounder.scaling))
    first, each = tiles[0].scales, [tile.scales for tile in tiles]
    scales = replace(
        first,
        values=replace(first.values, bits=np.concatenate([held.values.bits for held in each])),
        zeros=None if first.zeros is None else np.concatenate([held.zeros for held in each]),
        biases=first.biases and replace(first.biases, bits=np.concatenate([h.biases.bits for h in each if h.biases])),
    )
    return Chosen(
        {(op.target.name, 0): replace(tiles[0], codes=np.concatenate([t.codes for t in tiles]), scales=scales)}
    )
