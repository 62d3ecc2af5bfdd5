"""What mlx-lm does with each tensor of an architecture as it loads it. `make engines` writes the table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qconvert.models.layer_table import keys_of, look_up, rows_of
from qconvert.models.roles import Role
from qconvert.models.stacks import NUMBERED, SWITCH_STACK

if TYPE_CHECKING:
    from qconvert.models.model import Model

TABLE = Path(__file__).with_name("names.tsv")
_ANY_NUMBERS = ("0",) * 9  # more than any name has places for
_USUAL_PROJECTIONS = {numbered: usual for usual, numbered in NUMBERED.items()}


class Treatment(StrEnum):
    """What mlx-lm does with a tensor. The value is its letter in the table."""

    QUANTIZABLE = "q"
    KEPT = "k"  # its values stay, in a module that has no quantized form
    STACKED = "s"  # experts, which it gathers into one tensor for each projection
    ALTERED = "a"  # it is transposed, split or shifted
    DROPPED = "d"


class LoadedTensor(NamedTuple):
    """One tensor of a checkpoint, as mlx-lm has loaded it."""

    treatment: Treatment
    name: str  # for experts, the module that holds their stacks


@dataclass(frozen=True)
class MlxModel:
    """One architecture's row of the table."""

    tensors: Mapping[str, list[str]]  # by a key of `layer_table`: a treatment, and the name that mlx-lm gives it
    stacks: str  # what stands for `experts` in the names of stacks, if it takes quantized experts so
    rearranges: bool  # what it saves is no longer a checkpoint of transformers'
    needs: Sequence[str] = ()  # config keys that have no default
    reads: Sequence[str] = ()  # the keys of `config_keys.py` without which it fails, or runs another model
    ties: bool | None = None  # whether it ties the head if the config does not say; None if it never asks

    def loaded(self, name: str, base_prefix: str) -> LoadedTensor | None:
        """Returns what mlx-lm does with a tensor and what it calls it, or None for a plain vector or an unknown name.

        `name` may be the tensor's name in transformers' files or in mlx-lm's.
        """
        for table in (self.tensors, self._by_saved_name):
            for (treatment, template), numbers in look_up(table, name, base_prefix):
                return LoadedTensor(Treatment(treatment), template.format(*numbers))
        return None

    @cached_property
    def _by_saved_name(self) -> dict[str, list[str]]:
        """The entries of `tensors`, keyed by the names under which mlx-lm saves them."""
        table = {}
        for entry in self.tensors.values():
            _, template = entry
            if template:
                keys, _ = keys_of(template.format(*_ANY_NUMBERS), "")
                table[keys[-1]] = entry
        return table


@cache
def mlx_model(model_type: str) -> MlxModel | None:
    """Returns the table's row for an architecture, or None if mlx-lm has not been run on it."""
    row = rows_of(TABLE).get(model_type)
    return MlxModel(**json.loads(row)) if row else None


def loaded_tensor(model: "Model", name: str) -> LoadedTensor | None:
    """Returns what mlx-lm makes of a tensor, or None if that is unknown."""
    architecture = mlx_model(model.type)
    if architecture is None:
        return None
    stack = SWITCH_STACK.fullmatch(name)
    if stack:
        name = f"{stack[1]}.experts.0.{stack[2]}"
    return architecture.loaded(name, model.base_prefix)


def takes_quantized(model: "Model", name: str) -> bool | None:
    """Whether mlx-lm takes this weight quantized. None if that is unknown."""
    loaded = loaded_tensor(model, name)
    if loaded is None:
        return None
    if loaded.treatment is Treatment.ALTERED:
        return model.role(name) is Role.CONV1D  # it transposes such a layer's codes as it would its values
    return loaded.treatment is Treatment.QUANTIZABLE


def loaded_module(model: "Model", module: str) -> str:
    """Returns what mlx-lm calls a module or, for an expert, the stack that it joins."""
    loaded = loaded_tensor(model, f"{module}.weight")
    if loaded is None:
        return module
    if loaded.treatment is Treatment.STACKED:
        projection = module.rpartition(".")[2]
        return f"{loaded.name}.{_USUAL_PROJECTIONS.get(projection, projection)}"
    return loaded.name.removesuffix(".weight") if loaded.name else module
