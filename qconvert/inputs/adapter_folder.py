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
HASH_STEP = 1 << 20  # bytes
_LOADER_FILE = re.compile(
    r"(?:tokenizer|generation|(?:\w*pre)?processor|sentence_bert)_config\.json"
    r"|(?:special_tokens_map|added_tokens|chat_template|normalizer|modules|config_sentence_transformers)\.json"
    r"|merges\.txt|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(?:tokenization|(?:\w+_)?processing|feature_extraction)_\w+\.py"
    r"|\d+_[A-Z]\w+/(?:config\.json|model\.safetensors)"  # sentence-transformers' pooling and projections
)


def is_vocabulary(file: str) -> bool:
    """Returns whether a file is the vocabulary of the tokenizer at the top of a folder."""
    return "/" not in file and bool(VOCABULARY.fullmatch(file))


def is_loader_file(file: str) -> bool:
    """Returns whether a file belongs to a tokenizer, a chat template, a processor or the settings for generation."""
    return is_vocabulary(file) or bool(_LOADER_FILE.fullmatch(file))


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter in a local folder."""

    label: str  # as messages name it
    folder: Folder
    config: Json
    file: Checkpoint  # the one file that holds its tensors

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
        """The tokenizer, template, processor and generation files that were saved with the adapter.

        A link to nothing is among them, so that it is refused and the base's file does not take its place.
        """
        root = self.folder.path
        # Only sentence-transformers' numbered folders and additional_chat_templates/ hold any.
        paths = [*root.glob("*"), *root.glob("[0-9a]*/*")]
        files = [path.relative_to(root).as_posix() for path in paths if not path.is_dir()]
        return sorted(filter(is_loader_file, files))

    def extent(self, key: str, name: str) -> Extent:
        """Returns where the adapter's tensor `key` lies, to be read beside a model's tensors as `name`."""
        return self.file.extent(key)._replace(name=name, file=self.path, stored_as=key)

    def content(self, key: str) -> bytearray:
        """Returns all the bytes of one of the adapter's tensors."""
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
    """Opens an adapter's folder. One on the Hub is downloaded, since it is small and every batch reads some of it."""
    label = f"The adapter {os.fspath(source)}"
    path = path_of(source)
    hub_location = on_hub(source)
    if hub_location:
        from qconvert.hub.download import download_chosen

        repository, path_inside = hub_location
        path = download_chosen(repository, path_inside, _files_to_download)
    if path.name in (CONFIG, WEIGHTS, PICKLE):
        path = path.parent
    folder = Folder(path)
    config = read_document(folder, CONFIG)
    if config is None:
        subfolders = [inner_config.parent.name for inner_config in folder.path.glob(f"*/{CONFIG}")]
        example = f", such as its subfolder {max(subfolders)}" if subfolders else ""
        raise InputError(f"{label} has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote{example}.")
    if folder.size(WEIGHTS) is None:
        if folder.size(PICKLE) is None:
            raise InputError(f"{label} has no {WEIGHTS}. Download it again.")
        folder = PickledFolder(folder.shown, {WEIGHTS: PICKLE})
    return Adapter(label, folder, config, open_file(folder, WEIGHTS))


def _files_to_download(files: Collection[str]) -> list[str]:
    weights = WEIGHTS if WEIGHTS in files else PICKLE
    return [file for file in files if file in (CONFIG, MODEL_CONFIG, weights) or is_loader_file(file)]
