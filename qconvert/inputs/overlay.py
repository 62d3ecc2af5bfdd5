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
    taken: Collection[str] = ()  # from the adapter's folder
    written: Mapping[str, bytes] = field(default_factory=dict)  # made to fit the merged model
    hidden: Collection[str] = ()  # the base's, which would contradict those


def overlaid(base: Origin, adapter: Adapter, changes: FileChanges) -> Origin:
    kind = OverlaidFolder if isinstance(base, Folder) else Overlaid
    return kind(base, adapter, changes)


class Overlaid(Origin):
    """An extent names the adapter's tensors by the absolute path of their file."""

    def __init__(self, base: Origin, adapter: Adapter, changes: FileChanges) -> None:
        self.base = base
        self.changes = changes
        self.adapter_folder = adapter.folder
        self.name = base.name
        self.is_local = base.is_local
        self.revision = base.revision
        self.subfolder = base.subfolder
        # What the adapter's folder calls each file that is read from there.
        self._adapters = {file: file for file in changes.taken if file not in changes.written}
        self._adapters[adapter.path] = WEIGHTS
        self._replaced = {*changes.taken, *changes.written, *changes.hidden}
        self.dangling = [file for file in base.dangling if file not in self._replaced]
        self.unreadable = base.unreadable

    def _place(self, file: str) -> tuple[Origin, str]:
        """The origin that holds a file, and its name there."""
        return (self.adapter_folder, self._adapters[file]) if file in self._adapters else (self.base, file)

    @cached_property
    def files(self) -> Mapping[str, int]:
        kept = {file: size for file, size in self.base.files.items() if file not in self._replaced}
        return kept | {file: self.size(file) or 0 for file in (*self.changes.taken, *self.changes.written)}

    def size(self, file: str) -> int | None:
        if file in self.changes.written:
            return len(self.changes.written[file])
        if file in self._replaced and file not in self._adapters:
            return None
        origin, name = self._place(file)
        return origin.size(name)

    def label(self, file: str) -> str:
        origin, name = self._place(file)
        return origin.label(name)

    def leads_outside(self, file: str) -> bool:
        origin, name = self._place(file)
        return file not in self.changes.written and origin.leads_outside(name)

    def stamp(self, file: str) -> str:
        if file in self.changes.written:
            return hashlib.sha256(self.changes.written[file]).hexdigest()
        origin, name = self._place(file)
        return origin.stamp(name)

    def refuse_changed(self) -> None:
        self.base.refuse_changed()
        self.adapter_folder.refuse_changed()

    def read(self, file: str, offset: int, count: int) -> bytes:
        if file in self.changes.written:
            return self.changes.written[file][offset : offset + count]
        origin, name = self._place(file)
        return origin.read(name, offset, count)

    def copy(self, file: str, destination: Path) -> None:
        if file in self.changes.written:
            destination.write_bytes(self.changes.written[file])
        else:
            origin, name = self._place(file)
            origin.copy(name, destination)

    def scratch_size(self, batches: Sequence[Sequence[Extent]]) -> int:
        return self.base.scratch_size(self._of_base(batches))

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        with closing(self.base.stream(self._of_base(batches), scratch)) as stores:
            for store, batch in zip(stores, batches, strict=True):
                extents = [
                    each._replace(file=self._adapters[each.file]) for each in batch if each.file in self._adapters
                ]
                with self.adapter_folder.store(extents, scratch) as more:
                    yield Store({**store.places, **more.places})

    def _of_base(self, batches: Sequence[Sequence[Extent]]) -> list[list[Extent]]:
        return [[extent for extent in batch if extent.file not in self._adapters] for batch in batches]


class OverlaidFolder(Overlaid, Folder):
    """Over a local base, whose place on the disk it keeps."""

    def __init__(self, base: Origin, adapter: Adapter, changes: FileChanges) -> None:
        assert isinstance(base, Folder)
        Folder.__init__(self, base.shown)
        Overlaid.__init__(self, base, adapter, changes)

    def real(self, file: str) -> str:
        origin, name = self._place(file)
        assert isinstance(origin, Folder)
        return origin.real(name) if origin is self.base else str(origin.path / origin.real(name))
