"""A base model's files with an adapter's laid over them, so that the two are read as one checkpoint."""

import hashlib
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from qconvert.inputs.adapter_folder import WEIGHTS, Adapter
from qconvert.io.origin import Folder, Origin
from qconvert.io.store import Extent, Store


@dataclass(frozen=True)
class FileChanges:
    """How the side files of a merged model differ from the base's."""

    taken: Collection[str] = ()  # from the adapter's folder
    written: Mapping[str, bytes] = field(default_factory=dict)  # made to fit the merged model
    hidden: Collection[str] = ()  # the base's, which would contradict those


def overlaid(base: Origin, adapter: Adapter, changes: FileChanges) -> Origin:
    """Returns an origin that has the base's files with these changes, and can read the adapter's tensors too."""
    if isinstance(base, Folder):
        return OverlaidFolder(base, adapter, changes)
    return Overlaid(base, adapter, changes)


class Overlaid(Origin):
    """A base's files under an adapter's. An extent names the adapter's tensors by the absolute path of their file."""

    def __init__(self, base: Origin, adapter: Adapter, changes: FileChanges) -> None:
        self.base = base
        self.changes = changes
        self.adapter_folder = adapter.folder
        self.name = base.name
        self.is_local = base.is_local
        self.revision = base.revision
        self.subfolder = base.subfolder
        # What the adapter's folder calls each file that is read from there.
        self._adapter_files = {file: file for file in changes.taken if file not in changes.written}
        self._adapter_files[adapter.path] = WEIGHTS
        self._replaced = {*changes.taken, *changes.written, *changes.hidden}
        self.dangling = [file for file in base.dangling if file not in self._replaced]
        self.unreadable = base.unreadable

    def _locate(self, file: str) -> tuple[Origin, str]:
        """Returns the origin that holds a file, and the file's name there."""
        if file in self._adapter_files:
            return self.adapter_folder, self._adapter_files[file]
        return self.base, file

    @cached_property
    def files(self) -> Mapping[str, int]:
        sizes = {file: size for file, size in self.base.files.items() if file not in self._replaced}
        for file in (*self.changes.taken, *self.changes.written):
            sizes[file] = self.size(file) or 0
        return sizes

    def size(self, file: str) -> int | None:
        if file in self.changes.written:
            return len(self.changes.written[file])
        if file in self._replaced and file not in self._adapter_files:
            return None
        origin, name = self._locate(file)
        return origin.size(name)

    def label(self, file: str) -> str:
        origin, name = self._locate(file)
        return origin.label(name)

    def leads_outside(self, file: str) -> bool:
        origin, name = self._locate(file)
        return file not in self.changes.written and origin.leads_outside(name)

    def stamp(self, file: str) -> str:
        if file in self.changes.written:
            return hashlib.sha256(self.changes.written[file]).hexdigest()
        origin, name = self._locate(file)
        return origin.stamp(name)

    def refuse_changed(self) -> None:
        self.base.refuse_changed()
        self.adapter_folder.refuse_changed()

    def read(self, file: str, offset: int, count: int) -> bytes:
        if file in self.changes.written:
            return self.changes.written[file][offset : offset + count]
        origin, name = self._locate(file)
        return origin.read(name, offset, count)

    def copy(self, file: str, destination: Path) -> None:
        if file in self.changes.written:
            destination.write_bytes(self.changes.written[file])
        else:
            origin, name = self._locate(file)
            origin.copy(name, destination)

    def scratch_size(self, batches: Sequence[Sequence[Extent]]) -> int:
        return self.base.scratch_size(self._base_batches(batches))

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        with closing(self.base.stream(self._base_batches(batches), scratch)) as stores:
            for base_store, batch in zip(stores, batches, strict=True):
                with self.adapter_folder.store(self._adapter_extents(batch), scratch) as adapter_store:
                    yield Store({**base_store.places, **adapter_store.places})

    def _adapter_extents(self, batch: Sequence[Extent]) -> list[Extent]:
        """Returns the adapter's tensors in a batch, with the file names that its folder knows."""
        extents = [extent for extent in batch if extent.file in self._adapter_files]
        return [extent._replace(file=self._adapter_files[extent.file]) for extent in extents]

    def _base_batches(self, batches: Sequence[Sequence[Extent]]) -> list[list[Extent]]:
        """Returns the batches without the adapter's tensors."""
        base_batches = []
        for batch in batches:
            base_batches.append([extent for extent in batch if extent.file not in self._adapter_files])
        return base_batches


class OverlaidFolder(Overlaid, Folder):
    """An overlay on a local base. It is a folder too, at the base's place on the disk."""

    def __init__(self, base: Folder, adapter: Adapter, changes: FileChanges) -> None:
        Folder.__init__(self, base.shown)
        Overlaid.__init__(self, base, adapter, changes)

    def real(self, file: str) -> str:
        """Returns the name that a file has on the disk, which for one of the adapter's is an absolute path."""
        origin, name = self._locate(file)
        assert isinstance(origin, Folder)
        if origin is self.base:
            return origin.real(name)
        return str(origin.path / origin.real(name))
