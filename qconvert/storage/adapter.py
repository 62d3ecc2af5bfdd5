"""A PEFT adapter's folder: its config, and where its tensors lie."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from qconvert.errors import InputError
from qconvert.storage.checkpoint import Checkpoint, read_document
from qconvert.storage.documents import Json
from qconvert.storage.header import Tensor
from qconvert.storage.locate import Source, on_hub, path_of
from qconvert.storage.opening import open_file
from qconvert.storage.origin import Folder
from qconvert.storage.store import Extent

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


@dataclass(frozen=True)
class Adapter:
    label: str
    folder: Folder
    config: Json
    file: Checkpoint

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.file.tensors

    def extent(self, key: str, name: str) -> Extent:
        """Of one of its tensors, to be read beside a model's under another name."""
        return self.file.extent(key)._replace(name=name, file=str(self.folder.path / WEIGHTS))


def open_adapter(source: Source) -> Adapter:
    """One on the Hub is downloaded, since it is small and every batch reads some of it."""
    label, path = f"The adapter {os.fspath(source)}", path_of(source)
    if place := on_hub(source):
        from qconvert.storage.hub import finding

        with finding(*place, None) as (repository, _, _):
            path = repository.download(repository.files.keys() & {CONFIG, WEIGHTS})
    folder = Folder(path.parent if path.name in (CONFIG, WEIGHTS) else path)
    if (config := read_document(folder, CONFIG)) is None:
        raise InputError(f"{label} has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote.")
    if folder.size(WEIGHTS) is None:
        how = f", and {PICKLE} is not read. Save it again with PEFT" if folder.size(PICKLE) else ". Download it again"
        raise InputError(f"{label} has no {WEIGHTS}{how}.")
    return Adapter(label, folder, config, open_file(folder, WEIGHTS))
