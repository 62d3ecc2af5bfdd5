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
from qconvert.layouts.common.reader_and_writer import Hints
from qconvert.layouts.reading import Reading, read_checkpoint
from qconvert.layouts.stamp import read_stamp
from qconvert.schemes.formats import BF16, BY_DTYPE, DENSE, F16, F32, Format
from qconvert.weights.weight import View, Weight, weights_in

if TYPE_CHECKING:  # `inspect` does not need it, and has to start quickly
    from qconvert.models.model import Model


@dataclass(frozen=True)
class StoredModel:
    """A checkpoint, with its tensors grouped into logical weights. It holds no values, only headers and configs."""

    checkpoint: Checkpoint
    reading: Reading
    cast: Format | None = None  # the dtype that its dense tensors are to get
    notes: Sequence[str] = ()

    @cached_property
    def model(self) -> "Model":
        """The architecture, as the config and the weights' names and shapes tell it."""
        from qconvert.models.model import Model

        return Model(self.checkpoint.config, self.reading.weights.shapes)

    @cached_property
    def history(self) -> Mapping[str, list[str]]:
        """The earlier schemes of each weight that has any."""
        schemes = defaultdict(list)
        for shard in self.checkpoint.shards:
            stamp = read_stamp(shard.metadata, shard.file)
            for scheme, names in stamp.been_through.items():
                for name in names:
                    schemes[name].append(scheme)
        return dict(schemes)

    @property
    def is_quantized(self) -> bool:
        return bool(self.reading.weights.quantized)

    @property
    def is_rearranged(self) -> bool:
        """Whether the library that saved it has renamed, altered or dropped tensors."""
        return self.reading.is_rearranged(self.model)

    @property
    def file_format(self) -> str:
        """The value of `format` in the headers of any shard that is made from this model."""
        return self.reading.header_format(self.model)

    def model_format(self, weight: Weight | None = None) -> Format:
        """Returns the dtype in which loaders will hold the model, or this weight if the config names none."""
        declared = self.cast or self.model.format
        if declared:
            return declared
        if weight and not weight.scheme and weight.format:
            return weight.format
        return DENSE.get(self.reading.stamp.dtype, BF16)

    def dense_format(self, weight: Weight) -> Format | None:
        """Returns the dtype that a weight has if it is left unquantized, or None for a type that is only copied."""
        if weight.update:
            stored = BY_DTYPE.get(weight.update.dtype)
        elif weight.scheme:
            stored = None
        else:
            stored = weight.format
        if stored is None:
            return self.model_format(weight) if weight.scheme or weight.update else None
        if not self.cast:
            return stored
        # A 16-bit model keeps some vectors in FP32 on purpose, such as a router's correction or a state's decay.
        last_word = weight.name.rpartition(".")[2]
        is_special = len(weight.shape) < 2 and last_word not in ("weight", "bias")
        if stored == F32 and is_special and self._has_16_bit_matrices:
            return stored
        return self.cast

    @cached_property
    def _has_16_bit_matrices(self) -> bool:
        tensors = self.checkpoint.tensors.values()
        return any(len(tensor.shape) > 1 and tensor.dtype in (BF16.dtype, F16.dtype) for tensor in tensors)

    @cached_property
    def is_changed_by_steps(self) -> bool:
        """Whether a step, such as an adapter's merge, makes this another model than its files hold."""
        if self.checkpoint.overlay:
            return True
        return any(isinstance(weight, Weight) and weight.update for weight in self.reading.weights.stored.values())

    @property
    def is_altered(self) -> bool:
        """Whether it stands for other values than its files hold, after a cast or any other step."""
        return bool(self.cast) or self.is_changed_by_steps

    def in_dtype(self, format: Format) -> "StoredModel":
        """Returns this model as it will be once its unquantized tensors are cast."""
        config = with_dtype(self.checkpoint.config, format.name, stated=True)
        return replace(self, checkpoint=replace(self.checkpoint, config=config), cast=format)


def open_parts(source: Source, revision: str | None, hints: Hints, named: Collection[str] = ()) -> list[StoredModel]:
    """Opens a model, or each of a pipeline's denoisers. The first part's checkpoint stands for the whole.

    A text encoder is a part too if one of these globs matches its name, or if it is in torchao's layout.
    """

    def is_wanted(name: str, config: Json) -> bool:
        section = config.get("quantization_config")
        is_torchao = isinstance(section, dict) and section.get("quant_method") == "torchao"
        return is_torchao or any(fnmatchcase(name, glob) for glob in named)

    whole = with_text_encoders(open_checkpoint(source, revision), is_wanted)
    models = []
    for part in whole.parts:
        checkpoint = _without_tied_copies(part)
        models.append(StoredModel(checkpoint, read_checkpoint(checkpoint, hints)))
    return models


def matching(parts: Sequence[StoredModel], others: Sequence[StoredModel]) -> list[StoredModel]:
    """Returns a pipeline's parts, and also those of its text encoders that are among the other pipeline's parts."""
    roots = {part.checkpoint.root for part in parts}
    lacking = {other.checkpoint.root for other in others} - roots
    if not parts or not lacking:
        return list(parts)
    whole = with_text_encoders(parts[0].checkpoint, lambda name, _: f"{name}/" in lacking)
    checkpoints = list(whole.parts)
    first = replace(parts[0], checkpoint=checkpoints[0])
    encoders = [StoredModel(encoder, read_checkpoint(encoder)) for encoder in checkpoints[len(parts) :]]
    return [first, *parts[1:], *encoders]


def open_candidate(source: Source, revision: str | None, hints: Hints) -> list[StoredModel]:
    """Opens a checkpoint that is to be verified. Its digests are parsed at once, so that bad ones are a finding."""
    parts = open_parts(source, revision, hints)
    for part in parts:
        part.checkpoint.digests  # noqa: B018
    return parts


def _without_tied_copies(checkpoint: Checkpoint) -> Checkpoint:
    """Drops a pickle's extra names for its tied embedding, since loaders want only one of them in safetensors."""
    if not isinstance(checkpoint.origin, PickledFolder):
        return checkpoint
    from qconvert.models.tying import ALWAYS_TIED, TIED

    if checkpoint.config.get(TIED) is False and str(checkpoint.config.get("model_type")) not in ALWAYS_TIED:
        return checkpoint  # transformers then ties nothing, and wants every name
    copies = _tied_copies(checkpoint, checkpoint.origin)
    shards = []
    for shard in checkpoint.shards:
        kept = {name: tensor for name, tensor in shard.tensors.items() if name not in copies}
        if kept:
            shards.append(replace(shard, tensors=kept))
    return replace(checkpoint, shards=shards)


def _tied_copies(checkpoint: Checkpoint, pickle: PickledFolder) -> set[str]:
    """Returns the names of the embeddings and heads that only repeat an earlier embedding."""
    from qconvert.models.model import Model
    from qconvert.models.roles import Role

    tensors = checkpoint.tensors
    model = Model(checkpoint.config, {name: tensor.shape for name, tensor in tensors.items()})
    if not model.architecture:
        return set()
    embeddings = [name for name in tensors if model.role(name) is Role.EMBEDDING]
    heads = [name for name in tensors if model.role(name) is Role.TIED_HEAD]
    copies = set()
    for aliases in pickle.aliases:
        aliased_embeddings = [name for name in aliases if name in embeddings]
        copies.update(aliased_embeddings[1:])
    for head, embedding in product(heads, embeddings):
        if tensors[head][1:] != tensors[embedding][1:]:  # another dtype or shape
            continue
        is_alias = any(head in aliases and embedding in aliases for aliases in pickle.aliases)
        if is_alias or pickle.are_equal(checkpoint.extent(head), checkpoint.extent(embedding)):
            copies.add(head)
    return copies


def roundings(source: StoredModel, view: View) -> set[str]:
    """Returns the names of all the schemes that these values have been through, their present one included."""
    schemes = set()
    for weight in weights_in(view):
        if weight.scheme:
            schemes.add(weight.scheme.name)
        schemes.update(source.history.get(weight.name, ()))
    return schemes
