"""A checkpoint as its headers and config describe it, and the names that its files go by."""

import posixpath
import re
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
SHARD_NUMBER = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=(?:\.\w+)?\.safetensors$)")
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
    """One model. That of a diffusers pipeline is its first denoiser, and `parts` has them all."""

    origin: Origin
    is_file: bool
    root: str  # the subfolder that holds the weights and their config: "" or "name/"
    shards: Sequence[Shard]
    index_file: str | None
    config_file: str | None
    config: Json
    findings: Sequence[Finding]  # warnings
    unindexed: Sequence[str] = ()  # those of the shards that were found beside the model, as a draft layer's may be
    attached: Sequence[str] = ()  # safetensors files beside it that are loaded by themselves, such as a task's head
    duplicates: Sequence[str] = ()  # subfolders that hold this same model again
    others: Sequence["Checkpoint"] = ()  # a pipeline's further denoisers
    overlay: Mapping[str, Extent] = field(default_factory=dict)  # tensors that an adapter brings or replaces
    excluded: frozenset[str] = frozenset()  # side files that are to be taken as absent

    @property
    def label(self) -> str:
        return self.origin.label(self.shards[0].file if self.is_file else self.root)

    @property
    def parts(self) -> list["Checkpoint"]:
        return [self, *self.others]

    @cached_property
    def shard_of(self) -> Mapping[str, Shard]:
        return _joined(dict.fromkeys(shard.tensors, shard) for shard in self.shards)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return _joined(shard.tensors for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @cached_property
    def digests(self) -> Mapping[bytes, int]:
        """Of all the shards together, since a tensor may have been moved to another."""
        return _joined(read_digests(shard.metadata, self.origin.label(shard.file)) for shard in self.shards)

    def extent(self, name: str) -> Extent:
        if name in self.overlay:
            return self.overlay[name]
        shard = self.shard_of[name]
        tensor, stored = shard.tensors[name], self.digests.get(key_of(name)) if self.digests else None
        digest = None if stored is None else stored ^ salt_of(tensor.dtype, tensor.shape)
        return Extent(name, shard.file, shard.offsets[name], tensor.nbytes, digest)

    def read(self, name: str) -> bytes:
        """A whole tensor of the small kind that describes others."""
        _, file, offset, size, *_ = self.extent(name)
        if size > limits.CONFIG_BYTES:
            raise InputError(f"{name} has {size:,} bytes, past the limit of {limits.CONFIG_BYTES:,} for a descriptor.")
        return self.origin.read(file, offset, size)

    def document(self, file: str) -> Json | None:
        """A JSON file beside the config. A file that stands alone has none."""
        return None if self.is_file and self.config_file is None else read_document(self.origin, self.root + file)


def _joined(tables: Iterable[Mapping[K, T]]) -> dict[K, T]:
    joined: dict[K, T] = {}
    for table in tables:
        joined |= table
    return joined


def read_document(origin: Origin, file: str, is_index: bool = False) -> Json | None:
    size, limit = origin.size(file), limits.INDEX_BYTES if is_index else limits.CONFIG_BYTES
    if size is None:
        return None
    if size > limit:
        raise InputError(f"{origin.label(file)} has {size:,} bytes, past the limit of {limit:,}.")
    text = origin.read(file, 0, size)
    if is_index and text.count(f'{SUFFIX}"'.encode()) > limits.TENSORS:  # parsing so many would take seconds
        raise too_many_tensors(origin.label(file))
    return parse_object(text, origin.label(file))


def too_many_tensors(label: str) -> InputError:
    return InputError(f"{label} holds more than the limit of {limits.TENSORS:,} tensors.")


def has_loader_name(file: str) -> bool:
    return SHARD_NUMBER.sub("", file).removesuffix(SUFFIX) in (*STEMS, "consolidated")


def is_weights(file: str) -> bool:
    """Weights in any form, or their index."""
    name = posixpath.basename(file)
    return name.endswith(WEIGHT_SUFFIXES) or name.partition(".index.")[0].endswith(WEIGHT_SUFFIXES)


def folder_of(file: str) -> str:
    """Empty, or with a closing slash."""
    return file[: file.rfind("/") + 1]
