"""A PEFT adapter's folder: its config, its tensors, and the tokenizer and other files that were saved with them."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint, read_document
from qconvert.checkpoint.loader_documents import VOCABULARY
from qconvert.checkpoint.opening import open_file
from qconvert.checkpoint.pickled import PickledFolder
from qconvert.errors import InputError
from qconvert.inputs.locate import Source, on_hub, path_of
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.io.origin import Folder
from qconvert.io.store import Extent

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
MODEL_CONFIG = "config.json"  # some trainers save the whole model's beside the adapter
HASH_STEP = 1 << 20
_LOADER_FILE = re.compile(
    r"(?:tokenizer|generation|(?:\w*pre)?processor|sentence_bert)_config\.json"
    r"|(?:special_tokens_map|added_tokens|chat_template|normalizer|modules|config_sentence_transformers)\.json"
    r"|merges\.txt|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(?:tokenization|(?:\w+_)?processing|feature_extraction)_\w+\.py"
    r"|\d+_[A-Z]\w+/(?:config\.json|model\.safetensors)"  # sentence-transformers' pooling and projections
)


def is_vocabulary(file: str) -> bool:
    return "/" not in file and bool(VOCABULARY.fullmatch(file))


def is_loader_file(file: str) -> bool:
    """Whether it belongs to a tokenizer, a chat template, a processor or the settings for generation."""
    return is_vocabulary(file) or bool(_LOADER_FILE.fullmatch(file))


@dataclass(frozen=True)
class Adapter:
    label: str
    folder: Folder
    config: Json
    file: Checkpoint

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.file.tensors

    @cached_property
    def path(self) -> str:
        """The absolute path of the file that holds its tensors."""
        return str(self.folder.path / self.folder.real(WEIGHTS))

    @cached_property
    def model_config(self) -> Json:
        """The trained model's config, which is empty unless the trainer saved it too."""
        return read_document(self.folder, MODEL_CONFIG) or {}

    @cached_property
    def loader_files(self) -> list[str]:
        """A link to nothing is among them, so that it is refused and the base's file does not take its place."""
        paths = (*self.folder.path.glob("*"), *self.folder.path.glob("[0-9a]*/*"))
        files = (path.relative_to(self.folder.path).as_posix() for path in paths if not path.is_dir())
        return sorted(filter(is_loader_file, files))

    def extent(self, key: str, name: str) -> Extent:
        """Where one of its tensors lies, to be read beside a model's under another name."""
        return self.file.extent(key)._replace(name=name, file=self.path, stored_as=key)

    def content(self, key: str) -> bytearray:
        extent = self.file.extent(key)
        content = bytearray(extent.size)
        with self.folder.store([extent]) as store:
            store.read(key, 0, content)
        return content

    @cached_property
    def tensor_digests(self) -> dict[str, str]:
        """The SHA-256 of each tensor's dtype, shape and bytes."""
        digests = {}
        buffer = memoryview(bytearray(HASH_STEP))
        with self.folder.store([self.file.extent(key) for key in self.tensors]) as store:
            for key, tensor in self.tensors.items():
                digest = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
                for start in range(0, tensor.nbytes, HASH_STEP):
                    piece = buffer[: tensor.nbytes - start]
                    store.read(key, start, piece)
                    digest.update(piece)
                digests[key] = digest.hexdigest()
        return digests


def open_adapter(source: Source) -> Adapter:
    """One on the Hub is downloaded, since it is small and every batch reads some of it."""
    label = f"The adapter {os.fspath(source)}"
    path = path_of(source)
    if place := on_hub(source):
        from qconvert.hub.download import download_chosen

        path = download_chosen(*place, _needed)
    folder = Folder(path.parent if path.name in (CONFIG, WEIGHTS, PICKLE) else path)
    config = read_document(folder, CONFIG)
    if config is None:
        inner = sorted(found.parent.name for found in folder.path.glob(f"*/{CONFIG}"))
        example = f", such as its subfolder {inner[-1]}" if inner else ""
        raise InputError(f"{label} has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote{example}.")
    if folder.size(WEIGHTS) is None:
        if folder.size(PICKLE) is None:
            raise InputError(f"{label} has no {WEIGHTS}. Download it again.")
        folder = PickledFolder(folder.shown, {WEIGHTS: PICKLE})
    return Adapter(label, folder, config, open_file(folder, WEIGHTS))


def _needed(files: Collection[str]) -> list[str]:
    own = CONFIG, MODEL_CONFIG, WEIGHTS if WEIGHTS in files else PICKLE
    return [file for file in files if file in own or is_loader_file(file)]
