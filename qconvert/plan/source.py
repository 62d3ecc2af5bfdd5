"""A checkpoint with its weights read and its architecture known."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from qconvert.layouts.base import Hints
from qconvert.layouts.reading import Reading, read_checkpoint
from qconvert.layouts.stamp import read_stamp
from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.schemes.formats import BF16, DENSE, Format
from qconvert.storage.checkpoint import Checkpoint
from qconvert.storage.locate import Source, open_checkpoint

if TYPE_CHECKING:  # `inspect` does not need it, and has to start quickly
    from qconvert.models.model import Model


@dataclass(frozen=True)
class StoredModel:
    checkpoint: Checkpoint
    reading: Reading

    @cached_property
    def model(self) -> "Model":
        from qconvert.models.model import Model

        return Model(self.checkpoint.config, self.reading.weights.shapes)

    @cached_property
    def history(self) -> Mapping[str, list[str]]:
        """The earlier schemes of each weight that has any."""
        found = defaultdict(list)
        for shard in self.checkpoint.shards:
            for scheme, names in read_stamp(shard.metadata, shard.file).been_through.items():
                for name in names:
                    found[name].append(scheme)
        return dict(found)

    @property
    def is_quantized(self) -> bool:
        return bool(self.reading.weights.quantized)

    def model_format(self, weight: Weight | None = None) -> Format:
        """The dtype in which loaders will hold a weight."""
        own = weight.format if weight and not weight.scheme else None
        return self.model.format or own or DENSE.get(self.reading.stamp.dtype, BF16)


def open_parts(source: Source, revision: str | None, hints: Hints) -> list[StoredModel]:
    """The model, or each denoiser of a pipeline. The first part's checkpoint stands for the whole."""
    return [StoredModel(part, read_checkpoint(part, hints)) for part in open_checkpoint(source, revision).parts]


def roundings(source: StoredModel, view: View) -> set[str]:
    """The names of all the schemes that these values have been through, their present one included."""
    weights = weights_in(view)
    found = {weight.scheme.name for weight in weights if weight.scheme}
    return found.union(*(source.history.get(weight.name, ()) for weight in weights)) if source.history else found
