"""A checkpoint as its headers and config describe it, and the names that its files go by."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from qconvert.errors import Finding, InputError
from qconvert.io import limits
from qconvert.io.header import Shard, Tensor
from qconvert.io.json_documents import Json, parse_object
from qconvert.io.origin import Origin
from qconvert.io.store import Extent
from qconvert.io.stored_digests import key_of, read_digests, salt_of

K = TypeVar("K")
T = TypeVar("T")

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SHARD_NUMBER = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=(?:\.\w+)?\.safetensors$)")  # as in -00001-of-00003
STEMS = ("model", "diffusion_pytorch_model")  # what loaders look for first
WEIGHT_SUFFIXES = (
    SUFFIX,
    ".bin",
    ".pth",
    ".pt",
    ".ckpt",
    ".gguf",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".onnx_data",
    ".tflite",
)
WEIGHTS_KEY = "transformers_weights"  # in a config: the file or index that transformers loads in place of the usual


@dataclass(frozen=True)
class Checkpoint:
    """One model, as its headers and config describe it.

    The checkpoint of a diffusers pipeline is its first denoiser, and `parts` has them all.
    """

    origin: Origin
    is_file: bool  # the user named one safetensors file, and not a folder or an index
    root: str  # the subfolder that holds the weights and their config: "" or "name/"
    shards: Sequence[Shard]
    index_file: str | None
    config_file: str | None
    config: Json
    findings: Sequence[Finding]  # the flaws that did not keep it from being opened
    unindexed: Sequence[str] = ()  # those of the shards that were found beside the model, as a draft layer's may be
    attached: Sequence[str] = ()  # safetensors files beside it that are loaded by themselves, such as a task's head
    duplicates: Sequence[str] = ()  # subfolders that hold this same model again
    others: Sequence["Checkpoint"] = ()  # a pipeline's further denoisers
    overlay: Mapping[str, Extent] = field(default_factory=dict)  # tensors that an adapter brings or replaces
    excluded: frozenset[str] = frozenset()  # side files that are to be taken as absent

    @property
    def label(self) -> str:
        """The name that messages give the checkpoint."""
        path = self.shards[0].file if self.is_file else self.root
        return self.origin.label(path)

    @property
    def parts(self) -> list["Checkpoint"]:
        """This model and the others of its pipeline that are converted with it."""
        return [self, *self.others]

    @cached_property
    def shard_of(self) -> Mapping[str, Shard]:
        """Maps each tensor's name to the shard that holds it."""
        return _joined(dict.fromkeys(shard.tensors, shard) for shard in self.shards)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Maps each tensor's name to its entry, over all the shards."""
        return _joined(shard.tensors for shard in self.shards)

    @property
    def size(self) -> int:
        """The bytes of all the shards."""
        return sum(shard.size for shard in self.shards)

    @cached_property
    def digests(self) -> Mapping[bytes, int]:
        """The stored digests of all the shards together, since a tensor may have been moved to another shard."""
        return _joined(read_digests(shard.metadata, self.origin.label(shard.file)) for shard in self.shards)

    def extent(self, name: str) -> Extent:
        """Returns where a tensor's bytes lie, with their digest if the checkpoint stores one."""
        if name in self.overlay:
            return self.overlay[name]
        shard = self.shard_of[name]
        tensor = shard.tensors[name]
        digest = self.digests.get(key_of(name)) if self.digests else None
        if digest is not None:
            digest ^= salt_of(tensor.dtype, tensor.shape)
        return Extent(name, shard.file, shard.offsets[name], tensor.nbytes, digest)

    def read(self, name: str) -> bytes:
        """Returns all the bytes of a small tensor, of the kind that describes others."""
        extent = self.extent(name)
        limit = limits.CONFIG_BYTES
        if extent.size > limit:
            raise InputError(f"{name} has {extent.size:,} bytes, past the limit of {limit:,} for a descriptor.")
        return self.origin.read(extent.file, extent.offset, extent.size)

    def document(self, file: str) -> Json | None:
        """Returns a JSON file beside the config, or None if it is absent. A file that stands alone has none."""
        if self.is_file and self.config_file is None:
            return None
        return read_document(self.origin, self.root + file)


def _joined(tables: Iterable[Mapping[K, T]]) -> dict[K, T]:
    joined: dict[K, T] = {}
    for table in tables:
        joined |= table
    return joined


def read_document(origin: Origin, file: str, is_index: bool = False) -> Json | None:
    """Returns the JSON object in a file, or None if there is no such file. An index has its own limits."""
    size = origin.size(file)
    if size is None:
        return None
    limit = limits.INDEX_BYTES if is_index else limits.CONFIG_BYTES
    if size > limit:
        raise InputError(f"{origin.label(file)} has {size:,} bytes, past the limit of {limit:,}.")
    text = origin.read(file, 0, size)
    if is_index and text.count(f'{SUFFIX}"'.encode()) > limits.TENSORS:  # parsing so many would take seconds
        raise too_many_tensors(origin.label(file))
    return parse_object(text, origin.label(file))


def too_many_tensors(label: str) -> InputError:
    return InputError(f"{label} holds more than the limit of {limits.TENSORS:,} tensors.")


def has_loader_name(file: str) -> bool:
    """Returns whether a file, or its series of shards, has a name that loaders look for."""
    stem = SHARD_NUMBER.sub("", file).removesuffix(SUFFIX)
    return stem in STEMS or stem == "consolidated"


def is_weights(file: str) -> bool:
    """Returns whether a file holds weights in any format, or is the index of some."""
    name = posixpath.basename(file)
    indexed_name = name.partition(".index.")[0]
    return name.endswith(WEIGHT_SUFFIXES) or indexed_name.endswith(WEIGHT_SUFFIXES)


def folder_of(file: str) -> str:
    """Returns the folder of a relative path with its closing slash, or "" for a file at the top."""
    return file[: file.rfind("/") + 1]


def names_by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    """Groups paths by their folder, as `folder_of` gives it, and returns the names in each."""
    folders = defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(posixpath.basename(file))
    return folders
