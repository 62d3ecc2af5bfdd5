"""What mlx-lm does with each tensor of an architecture as it loads it. `make engines` writes the table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from qconvert.models.layer_table import keys_of, look_up, rows_of

TABLE = Path(__file__).with_name("mlx_names.tsv")


class Fate(StrEnum):
    QUANTIZABLE = "q"
    KEPT = "k"  # its values stay, in a module that has no quantized form
    STACKED = "s"  # experts, which it gathers into one tensor for each projection
    ALTERED = "a"  # it is transposed, split or shifted
    DROPPED = "d"


class Loaded(NamedTuple):
    fate: Fate
    name: str  # for experts, the module that holds their stacks


@dataclass(frozen=True)
class MlxModel:
    tensors: Mapping[str, list[str]]  # by a key of `layer_table`: a fate, and the name that mlx-lm gives it
    stacks: str  # what stands for `experts` in the names of stacks, if it takes quantized experts so
    rearranges: bool  # what it saves is no longer a checkpoint of transformers'
    needs: Sequence[str] = ()  # config keys that have no default
    reads: Sequence[str] = ()  # those of `models/mlx_config.py` without which it fails, or runs another model
    ties: bool | None = None  # whether it ties the head if the config does not say; None if it never asks

    def loaded(self, name: str, base_prefix: str) -> Loaded | None:
        """For a tensor under its name in transformers' files, or in mlx-lm's own. Plain vectors are not listed."""
        for table in (self.tensors, self._saved):
            for (fate, template), numbers in look_up(table, name, base_prefix):
                return Loaded(Fate(fate), template.format(*numbers))
        return None

    @cached_property
    def _saved(self) -> dict[str, list[str]]:
        named = (entry for entry in self.tensors.values() if entry[1])
        return {keys_of(entry[1].format(*"0" * 9), "")[0][-1]: entry for entry in named}


@cache
def mlx_model(model_type: str) -> MlxModel | None:
    row = rows_of(TABLE).get(model_type)
    return MlxModel(**json.loads(row)) if row else None
