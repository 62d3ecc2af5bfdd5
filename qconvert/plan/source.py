"""A checkpoint with its weights read and its architecture known."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.opening import with_text_encoders
from qconvert.checkpoint.pickled import PickledFolder
from qconvert.inputs.locate import Source, open_checkpoint
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import with_dtype
from qconvert.layouts.common.interfaces import Hints
from qconvert.layouts.reading import Reading, read_checkpoint
from qconvert.layouts.stamp import read_stamp
from qconvert.schemes.formats import BF16, BY_DTYPE, DENSE, F16, F32, Format
from qconvert.weights.weight import View, Weight, weights_in

if TYPE_CHECKING:  # `inspect` does not need it, and has to start quickly
    from qconvert.models.model import Model


@dataclass(frozen=True)
class StoredModel:
    checkpoint: Checkpoint
    reading: Reading
    cast: Format | None = None  # the dtype that its dense tensors are to get
    notes: Sequence[str] = ()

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

    @property
    def is_rearranged(self) -> bool:
        """Whether the library that saved it has renamed, altered or dropped tensors."""
        return self.reading.is_rearranged(self.model)

    @property
    def file_format(self) -> str:
        """For the headers of what is made from it."""
        return self.reading.header_format(self.model)

    def model_format(self, weight: Weight | None = None) -> Format:
        """The dtype in which loaders will hold a weight."""
        own = weight.format if weight and not weight.scheme else None
        return self.cast or self.model.format or own or DENSE.get(self.reading.stamp.dtype, BF16)

    def dense_format(self, weight: Weight) -> Format | None:
        """The dtype that a weight has if it is left unquantized. None for a type that is only ever copied."""
        own = BY_DTYPE.get(weight.update.dtype) if weight.update else None if weight.scheme else weight.format
        if own is None:
            return self.model_format(weight) if weight.scheme or weight.update else None
        # A 16-bit model keeps some vectors in FP32 on purpose, such as a router's correction or a state's decay.
        is_special = len(weight.shape) < 2 and weight.name.rpartition(".")[2] not in ("weight", "bias")
        return own if not self.cast or (own == F32 and is_special and self._is_narrow) else self.cast

    @cached_property
    def _is_narrow(self) -> bool:
        return any(
            len(shape) > 1 and dtype in (BF16.dtype, F16.dtype) for _, dtype, shape in self.checkpoint.tensors.values()
        )

    @property
    def is_altered(self) -> bool:
        """Whether it stands for other values than its files hold."""
        return bool(self.cast or self.checkpoint.overlay)

    def in_dtype(self, format: Format) -> "StoredModel":
        config = with_dtype(self.checkpoint.config, format.name, stated=True)
        return replace(self, checkpoint=replace(self.checkpoint, config=config), cast=format)


def open_parts(source: Source, revision: str | None, hints: Hints, named: Collection[str] = ()) -> list[StoredModel]:
    """The model, or a pipeline's denoisers. The first part's checkpoint stands for the whole.

    A text encoder is a part too if one of these globs matches its name, or if it is in torchao's layout.
    """

    def is_wanted(name: str, config: Json) -> bool:
        section = config.get("quantization_config")
        is_ours = isinstance(section, dict) and section.get("quant_method") == "torchao"
        return is_ours or any(fnmatchcase(name, glob) for glob in named)

    parts = map(_tied_once, with_text_encoders(open_checkpoint(source, revision), is_wanted).parts)
    return [StoredModel(part, read_checkpoint(part, hints)) for part in parts]


def matching(parts: Sequence[StoredModel], others: Sequence[StoredModel]) -> list[StoredModel]:
    """With the text encoders that are parts of the other pipeline too."""
    lacking = {other.checkpoint.root for other in others} - {part.checkpoint.root for part in parts}
    if not (parts and lacking):
        return list(parts)
    first, *rest = with_text_encoders(parts[0].checkpoint, lambda name, _: f"{name}/" in lacking).parts
    more = [StoredModel(part, read_checkpoint(part)) for part in rest[len(parts) - 1 :]]
    return [replace(parts[0], checkpoint=first), *parts[1:], *more]


def open_candidate(source: Source, revision: str | None, hints: Hints) -> list[StoredModel]:
    """For verification, where malformed digests are a finding too."""
    parts = open_parts(source, revision, hints)
    for part in parts:
        part.checkpoint.digests  # noqa: B018
    return parts


def _tied_once(checkpoint: Checkpoint) -> Checkpoint:
    """A pickle holds a tied tensor under each of its names, and loaders want only the embedding's in safetensors."""
    if not isinstance(checkpoint.origin, PickledFolder):
        return checkpoint
    from qconvert.models.model import Model
    from qconvert.models.roles import Role
    from qconvert.models.tying import ALWAYS_TIED, TIED

    if checkpoint.config.get(TIED) is False and str(checkpoint.config.get("model_type")) not in ALWAYS_TIED:
        return checkpoint  # transformers then ties nothing, and wants every name
    origin, tensors = checkpoint.origin, checkpoint.tensors
    model = Model(checkpoint.config, {name: tensor.shape for name, tensor in tensors.items()})
    roles = Role.EMBEDDING, Role.TIED_HEAD
    tables, heads = ([name for name in tensors if model.architecture and model.role(name) is role] for role in roles)
    copies = {name for names in origin.aliases for name in [each for each in names if each in tables][1:]}
    for head, table in product(heads, tables):
        is_alias = any({head, table} <= {*names} for names in origin.aliases)
        if tensors[head][1:] == tensors[table][1:] and (
            is_alias or origin.are_equal(*map(checkpoint.extent, (head, table)))
        ):
            copies.add(head)
    shards = [replace(s, tensors={n: t for n, t in s.tensors.items() if n not in copies}) for s in checkpoint.shards]
    return replace(checkpoint, shards=[shard for shard in shards if shard.tensors])


def roundings(source: StoredModel, view: View) -> set[str]:
    """The names of all the schemes that these values have been through, their present one included."""
    weights = weights_in(view)
    found = {weight.scheme.name for weight in weights if weight.scheme}
    return found.union(*(source.history.get(weight.name, ()) for weight in weights)) if source.history else found
