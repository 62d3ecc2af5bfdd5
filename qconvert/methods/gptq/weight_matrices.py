"""Where each matrix that the plan quantizes lies: in a layer's stored tensors, and in the running model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey
from qconvert.models.names import expert_in
from qconvert.plan.operations import Quantize
from qconvert.runtime.preparation import Prepared
from qconvert.weights.weight import Slice, Stack, Weight, geometry_of

_HASHED_ROWS = 256  # at a time


@dataclass(frozen=True)
class Matrix:
    """One matrix of an operation's target. A stack of experts has several, and any other weight has one."""

    operation: Quantize
    index: int  # among the operation's matrices
    shared: float | None  # the scale that it shares with its fused set, if its scheme has one
    stored_name: str  # the source's name for the tensor that it lies in
    values: Tensor  # a view of that tensor, with output channels as rows


def matrices_by_input(
    model: LayeredModel, tensors: Mapping[str, Tensor], prepared: Sequence[Prepared]
) -> dict[MatrixKey, list[Matrix]]:
    """Returns the matrices to quantize, by the matrix of the running model whose inputs they take.

    `tensors` are the layer's, under their stored names.
    """
    matrices = defaultdict(list)
    for item in prepared:
        operation = item.operation
        if not isinstance(operation, Quantize) or not operation.target.parameters:
            continue
        matrix_count = geometry_of(operation.source)[0]
        for index in range(matrix_count):
            view = _single_view(operation, index)
            if view is None:
                continue
            weight = view.weight if isinstance(view, Slice) else view
            tensor = tensors[weight.name]
            if tensor.ndim not in (2, 3):
                continue
            stored_index, values = _values_in(tensor, weight, view, index)
            shared = None if item.shared is None else float(item.shared[index])
            key = _key_in_model(model, weight.name, stored_index)
            matrices[key].append(Matrix(operation, index, shared, weight.name, values))
    return dict(matrices)


def _single_view(operation: Quantize, index: int) -> Weight | Slice | None:
    """Returns what one of an operation's matrices is made from, or None if it is joined from several tensors."""
    if not isinstance(operation.source, Stack):
        return operation.source
    views = operation.source.members[index]
    return views[0] if len(views) == 1 else None


def _values_in(tensor: Tensor, weight: Weight, view: Weight | Slice, index: int) -> tuple[int, Tensor]:
    """Returns which of a stored tensor's matrices a view lies in, and the view's rows of it, without a copy."""
    oriented = tensor.mT if weight.transposed else tensor
    stored_matrices = oriented.view(weight.geometry)
    if isinstance(view, Slice):
        return view.index, stored_matrices[view.index, view.first :: view.step][: view.rows]
    stored_index = index % len(stored_matrices)
    return stored_index, stored_matrices[stored_index]


def _key_in_model(model: LayeredModel, stored_name: str, stored_index: int) -> MatrixKey:
    """Returns the running model's matrix for a stored one. The model may stack experts that the files keep apart."""
    parameter = model.parameter_of[stored_name]
    if model.model.get_parameter(parameter).ndim != 3:
        return MatrixKey(parameter)
    expert = expert_in(stored_name)
    return MatrixKey(parameter, expert.number if expert else stored_index)


def output_channels(model: LayeredModel, key: MatrixKey, matrix: Matrix) -> Tensor | None:
    """Returns which output of the running model's matrix each row of a stored one gives, or None if some give none.

    Loading may have joined, reordered or transposed the stored tensors, so the rows are found by their values.
    """
    running: Tensor = model.model.get_parameter(key.parameter)
    if running.ndim == 3:
        running = running[key.expert]
    rows = matrix.values.to(running)
    orientations = [oriented for oriented in (running, running.T) if oriented.shape[1] == rows.shape[1]]
    if any(torch.equal(oriented, rows) for oriented in orientations):
        return torch.arange(len(rows))
    wanted = _row_hashes(rows)
    for oriented in orientations:
        hashes, order = _row_hashes(oriented).sort(stable=True)
        places = torch.searchsorted(hashes, wanted).clamp(max=len(hashes) - 1)
        if torch.equal(hashes[places], wanted):
            return order[places].cpu()
    return None


def _row_hashes(rows: Tensor) -> Tensor:
    """Returns a number for each row that depends on all of its bits, and on no order of summation."""
    factors = torch.randint(1 << 31, rows.shape[1:], generator=torch.Generator().manual_seed(0)).to(rows.device)
    return torch.cat([(band.float().view(torch.int32) * factors).sum(1) for band in rows.split(_HASHED_ROWS)])
