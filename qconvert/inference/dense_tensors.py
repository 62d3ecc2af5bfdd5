"""From a checkpoint's weights, in any layout, to the tensors that its unquantized model's files would hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.backends.base import Backend
from qconvert.backends.reference import TORCH_DTYPES
from qconvert.backends.select import Device
from qconvert.io.store import Store
from qconvert.models.roles import Role
from qconvert.models.stacks import Stacking
from qconvert.plan.dequantize import original_stacking, rearranged_experts
from qconvert.plan.operations import Operation
from qconvert.plan.source import StoredModel
from qconvert.runtime import tiles
from qconvert.runtime.pool import Pool
from qconvert.schemes.formats import F32, Format
from qconvert.weights.weight import Slice, Stack, View, Weight, weights_in


@dataclass(frozen=True)
class DenseNames:
    """What the unquantized model calls each of a checkpoint's weights, and how it groups their experts."""

    # From each stored weight's name to those of the dense tensors that it goes into. Most have just their own.
    by_stored_name: Mapping[str, list[str]]
    # From a dense tensor's name to the operation that stacks or splits experts to make it.
    regrouped: Mapping[str, Operation]

    def tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the dense tensors that these decoded weights make. A stack must be given all its members."""
        dense = {}
        for stored_name, tensor in stored.items():
            for name in self.by_stored_name[stored_name]:
                if name not in self.regrouped:
                    dense[name] = tensor
                elif name not in dense:
                    dense[name] = _regrouped_tensor(self.regrouped[name], stored)
        return dense


def dense_names(checkpoint: StoredModel, source: StoredModel | None) -> DenseNames:
    """Returns the checkpoint's dense names. Its `source` tells those that another tool has changed."""
    stacking = original_stacking(checkpoint) or (_stacking_in(source) if source else None)
    original_names = _names_before_rearranging(checkpoint, source) if source else {}
    by_stored_name = {name: [original_names.get(name, name)] for name in checkpoint.reading.weights}
    regrouped = {}
    planned = rearranged_experts(checkpoint, stacking, F32)
    by_stored_name |= {name: [] for name in planned}
    for operations in planned.values():
        for operation in operations:
            name = original_names.get(operation.target.name, operation.target.name)
            regrouped[name] = operation
            for member_name in {member.name for member in weights_in(operation.source)}:
                by_stored_name[member_name].append(name)
    return DenseNames(by_stored_name, regrouped)


def _stacking_in(source: StoredModel) -> Stacking | None:
    """Returns how the source stacks its experts, or None if it keeps them apart or has none."""
    for name in source.model.shapes:
        if source.model.role(name) is Role.STACKED_EXPERTS:
            return source.model.stacking(name)
    return None


def _names_before_rearranging(checkpoint: StoredModel, source: StoredModel) -> dict[str, str]:
    """Returns the source's name for each tensor that the library which saved the checkpoint has renamed."""
    if not checkpoint.is_rearranged:
        return {}
    counterparts = checkpoint.reading.counterparts(checkpoint.model, source.reading, source.model)
    return {name: weight.name for name, weight in counterparts.items()}


def _regrouped_tensor(operation: Operation, stored: Mapping[str, Tensor]) -> Tensor:
    matrices = matrices_of(operation.source, stored)
    if operation.target.transposed:
        matrices = matrices.mT
    return matrices.reshape(operation.target.shape)


def matrices_of(view: View, stored: Mapping[str, Tensor]) -> Tensor:
    """Returns a view's batch of matrices, with output channels as rows, given decoded weights by their names."""
    if isinstance(view, Slice):
        matrix = matrices_of(view.weight, stored)[view.index]
        return matrix[view.first :: view.step][: view.rows][None]
    if isinstance(view, Stack):
        return torch.stack([_joined_rows(members, view.interleaved, stored) for members in view.members])
    tensor = stored[view.name].view(view.shape)
    oriented = tensor.mT if view.transposed else tensor
    return oriented.reshape(view.geometry)


def _joined_rows(members: Iterable[View], interleaved: bool, stored: Mapping[str, Tensor]) -> Tensor:
    matrices = [matrices_of(member, stored)[0] for member in members]
    if interleaved:
        return torch.stack(matrices, dim=1).flatten(0, 1)
    return torch.cat(matrices)


def read_weights(store: Store, weights: Iterable[Weight], matrix_format: Format) -> dict[str, Tensor]:
    """Returns the weights' values by name. One that is quantized, or that a step changes, is decoded.

    A matrix is decoded to `matrix_format`, and a vector to FP32, in which models keep some.
    """
    listed = list(weights)

    def read(backend: Backend, weight: Weight) -> Tensor:
        if weight.scheme is None and weight.update is None:
            return _stored_tensor(store, weight)
        return _decoded_tensor(backend, store, weight, matrix_format if len(weight.shape) > 1 else F32)

    with Pool(Device("cpu", "", torch.get_num_threads())) as pool:
        return {weight.name: tensor for weight, tensor in zip(listed, pool.map(read, listed), strict=True)}


def _stored_tensor(store: Store, weight: Weight) -> Tensor:
    from safetensors.torch import _getdtype

    tensor = weight.data.tensor
    raw = torch.empty(tensor.nbytes, dtype=torch.uint8)
    store.read(tensor.name, 0, raw.numpy())
    return raw.view(_getdtype(tensor.dtype)).view(weight.shape)


def _decoded_tensor(backend: Backend, store: Store, weight: Weight, format: Format) -> Tensor:
    decoded = torch.empty(weight.geometry, dtype=TORCH_DTYPES[format])
    decoded_bytes = decoded.view(torch.uint8).numpy()
    for span in tiles.spans(weight, backend.tile_values):
        tile = tiles.read_tile(backend, store, weight, span)
        bits = backend.decode(tile, format, compare=False).bits
        decoded_bytes[span.matrix, span.start : span.stop] = bits.view("uint8")
    if weight.transposed:
        decoded = decoded.mT.contiguous()
    return decoded.view(weight.shape)
