"""Where each stored weight of a layer lies in the running model, which may join, stack or turn them.

A transform is found on the running model's matrices, and is stored as terms on the weights in the files.
"""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey
from qconvert.io.store import Store
from qconvert.models.names import expert_in, in_any_expert
from qconvert.models.roles import Role
from qconvert.plan.source import StoredModel
from qconvert.runtime import numpy_decoding, tiles
from qconvert.weights.adapter_terms import TransformTerm
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Weight

Terms = dict[str, list[TransformTerm]]  # by the name of a stored weight


class Placement(NamedTuple):
    """One stored weight, as a run of output channels of a matrix of the running model, or of each of its experts."""

    name: str
    key: MatrixKey
    experts: Sequence[int | None]  # those that it holds, or just None if it is no expert's
    output_axis: int  # of the stored tensor
    rows: slice

    @property
    def input_axis(self) -> int:
        return -2 if self.output_axis == -1 else -1


@dataclass(frozen=True)
class LayerWeights:
    """The weights of a layer that is in memory. `located_layer` makes it.

    A family is a parameter's name with a star for any expert's number, so that it stands for that in all experts.
    """

    model: LayeredModel
    placements: Mapping[str, Sequence[Placement]]  # by family. One that could not be placed whole is absent
    turned: frozenset[str]  # the families whose parameters have their output channels as columns
    vectors: Mapping[str, str]  # the stored name of each parameter of one axis

    def matrix(self, key: MatrixKey) -> Tensor:
        """Returns a view of one matrix of the running model, with its output channels as rows."""
        matrix = _running_matrix(self.model, key)
        return matrix.T if family_of(key) in self.turned else matrix

    def keys_of(self, family: str) -> dict[int | None, MatrixKey]:
        """Returns each of a family's matrices, by its expert's number."""
        keys: dict[int | None, MatrixKey] = {}
        for placement in self.placements[family]:
            parameter = placement.key.parameter
            is_stacked = self.model.model.get_parameter(parameter).ndim == 3
            keys |= {expert: MatrixKey(parameter, expert if is_stacked else None) for expert in placement.experts}
        return keys

    def shape_of(self, family: str) -> tuple[int, int]:
        """Returns the numbers of output and of input channels."""
        outputs, inputs = self.matrix(self.placements[family][0].key).shape
        return outputs, inputs

    def bias_of(self, parameter: str) -> str | None:
        """Returns the running model's name for the bias beside a weight or a norm's gain, if it has one."""
        module, _, leaf = parameter.rpartition(".")
        bias = getattr(self.model.model.get_submodule(module), "bias", None)
        return f"{module}.bias" if leaf == "weight" and isinstance(bias, Tensor) else None


def family_of(key: MatrixKey) -> str:
    return in_any_expert(key.parameter)


def expert_of(key: MatrixKey) -> int | None:
    """Returns the number of the expert that a matrix belongs to, whether the model stacks its experts or lists them."""
    listed = expert_in(key.parameter)
    return listed.number if listed else key.expert


@contextmanager
def located_layer(model: LayeredModel, number: int) -> Generator[tuple[Store, LayerWeights]]:
    """Holds one layer in memory, and yields the store that it was read from and the places of its weights."""
    with model.loaded_layer(number) as store:
        yield store, _locate_weights(model, store, model.weights_of(number))


def _locate_weights(model: LayeredModel, store: Store, weights: Sequence[Weight]) -> LayerWeights:
    """Finds the stored tensors of a layer that is in memory among its parameters, by their values."""
    placements = defaultdict(list)
    unplaced: set[str] = set()
    turned = set()
    vectors = {}
    for weight in weights:
        keys = model.matrix_keys(weight.name)
        if len(weight.shape) < 2:
            if model.model.get_parameter_or_buffer(keys[0].parameter).shape == weight.shape:
                vectors[keys[0].parameter] = weight.name
            continue
        located = _locate(model, store, weight, keys[0]) if len(keys) == 1 else None
        if located is None:
            unplaced.update(map(family_of, keys))
            continue
        placement, is_turned = located
        placements[family_of(placement.key)].append(placement)
        if is_turned:
            turned.add(family_of(placement.key))
    placed = {family: members for family, members in placements.items() if family not in unplaced}
    return LayerWeights(model, placed, frozenset(turned), vectors)


def _locate(model: LayeredModel, store: Store, weight: Weight, key: MatrixKey) -> tuple[Placement, bool] | None:
    """Returns a stored matrix's place, and whether the running one is turned. None if its rows are not all there."""
    parameter = model.model.get_parameter_or_buffer(key.parameter)
    output_axis = _output_axis(model.source, weight) if len(weight.shape) < 4 else None
    if parameter.ndim not in (2, 3) or output_axis is None or not weight.parameters:
        return None
    experts: Sequence[int | None] = [expert_of(key)]
    if len(weight.shape) == 3:
        experts = range(weight.shape[0])
        key = MatrixKey(key.parameter, 0)
    if (key.expert is None) != (parameter.ndim == 2):
        return None
    oriented_weight = oriented(weight, transposed=output_axis == -1)
    row_count = oriented_weight.geometry[1]
    first_row = _read_row(store, oriented_weight, 0).to(parameter)
    last_row = _read_row(store, oriented_weight, row_count - 1).to(parameter)
    running = _running_matrix(model, key)
    for is_turned in (False, True):
        rows = _rows_holding(running.T if is_turned else running, first_row, last_row, row_count)
        if rows:
            return Placement(weight.name, key, experts, output_axis, rows), is_turned
    return None


def _output_axis(source: StoredModel, weight: Weight) -> int | None:
    """Returns the axis of a stored weight that runs over its output channels, or None if that is unknown."""
    if len(weight.shape) == 2:
        if source.model.role(weight.name) is Role.STACKED_EXPERTS:  # they lie end to end, as DBRX's do
            return None
        return -1 if source.model.is_conv1d(weight.module) else -2
    stacking = source.model.stacking(weight.name)
    if stacking is None:
        return None
    return -1 if stacking.is_transposed else -2


def _running_matrix(model: LayeredModel, key: MatrixKey) -> Tensor:
    parameter: Tensor = model.model.get_parameter_or_buffer(key.parameter)
    return parameter if key.expert is None else parameter[key.expert]


def _read_row(store: Store, weight: Weight, row: int) -> Tensor:
    """Returns one row of a weight's first matrix."""
    tile = tiles.read_tile(CpuBackend(), store, weight, tiles.Span(0, row, row + 1))
    return torch.tensor(numpy_decoding.decode(tile)[0])


def _rows_holding(matrix: Tensor, first_row: Tensor, last_row: Tensor, count: int) -> slice | None:
    """Returns the run of so many rows of a matrix that starts and ends with these, if there is one."""
    if matrix.shape[1] != len(first_row) or len(matrix) < count:
        return None
    for first in (matrix[: len(matrix) - count + 1, 0] == first_row[0]).nonzero()[:, 0].tolist():
        if torch.equal(matrix[first], first_row) and torch.equal(matrix[first + count - 1], last_row):
            return slice(first, first + count)
    return None


def factor_bytes(factors: Tensor) -> bytes:
    return factors.float().cpu().numpy().astype("<f4").tobytes()


def add_terms(terms: Terms, more: Mapping[str, Sequence[TransformTerm]]) -> None:
    """Adds further terms after those that each weight has."""
    for name, later_terms in more.items():
        terms.setdefault(name, []).extend(later_terms)
