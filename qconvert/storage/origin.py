"""Origins: places that hold a checkpoint's files. This one is a local folder."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from qconvert.errors import InputError
from qconvert.storage import limits
from qconvert.storage.store import Extent, Place, Store
from qconvert.storage.system import advise

READ_AHEAD_BYTES, READ_AHEAD_STEP = 256 << 20, 1 << 20


class Origin(ABC):
    """File names are relative and use `/`. An origin can be pickled, to be read on another machine."""

    name: str  # of the folder or repository
    is_local = False
    revision: str | None = None
    dangling: Sequence[str] = ()  # links to nothing, met while listing `files`

    @abstractmethod
    def label(self, file: str) -> str:
        """The file as a message names it."""

    @property
    @abstractmethod
    def files(self) -> Mapping[str, int]:
        """Every file's size."""

    def size(self, file: str) -> int | None:
        return self.files.get(file)

    def leads_outside(self, file: str) -> bool:
        return False

    @abstractmethod
    def stamp(self, file: str) -> str:
        """Text that changes whenever the file does."""

    @abstractmethod
    def read(self, file: str, offset: int, count: int) -> bytes: ...

    @abstractmethod
    def copy(self, file: str, destination: Path) -> None: ...

    def scratch_size(self, batches: Sequence[Sequence[Extent]]) -> int:
        """The most disk that streaming these takes."""
        return 0

    @abstractmethod
    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        """A store for each batch in turn, good until the next is asked for. `scratch` is a folder for spooling."""


class Folder(Origin):
    is_local = True

    def __init__(self, path: Path) -> None:
        self.shown, self.path = path, path.resolve()
        self.name = self.path.name
        # A snapshot in the Hub cache is named by its commit.
        repository = self.path.parent.parent.name.split("--")
        if self.path.parent.name == "snapshots" and repository[0] == "models":
            self.name, self.revision = "/".join(repository[1:]), self.path.name

    def label(self, file: str) -> str:
        return str(self.shown / file)

    @cached_property
    def files(self) -> Mapping[str, int]:
        found, dangling, seen = {}, [], {self.path, *self.path.parents}
        for parent, folders, names in os.walk(self.path, followlinks=True):
            seen.add(Path(parent).resolve())
            visible = (name for name in sorted(folders) if not name.startswith(".") and name != "__pycache__")
            folders[:] = [name for name in visible if Path(parent, name).resolve() not in seen]  # links may loop
            for name in sorted(names):
                file = Path(parent, name).relative_to(self.path).as_posix()
                if (size := self.size(file)) is not None:
                    found[file] = size
                elif not name.startswith(".") and not os.path.exists(self.path / file):
                    dangling.append(file)
            if len(found) > limits.FILES:
                raise InputError(f"{self.shown} holds more than {limits.FILES:,} files. Name the model's own folder.")
        self.dangling = dangling
        return found

    def size(self, file: str) -> int | None:
        path = self.path / file
        return path.stat().st_size if os.path.isfile(path) else None

    def leads_outside(self, file: str) -> bool:
        """Whether it is a link out of the folder, other than the Hub cache's links to its blobs."""
        target = (self.path / file).resolve()
        return not target.is_relative_to(self.path) and "blobs" not in target.parts[-3:-1]

    def stamp(self, file: str) -> str:
        # The change time catches an edit that restores the modification time.
        status = (self.path / file).stat()
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def read(self, file: str, offset: int, count: int) -> bytes:
        with open(self._open(file), "rb") as handle:
            handle.seek(offset)
            return handle.read(count)

    def copy(self, file: str, destination: Path) -> None:
        shutil.copyfile(self.path / file, destination)

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        with ThreadPoolExecutor(1) as ahead:
            for batch, following in zip_longest(batches, batches[1:], fillvalue=()):
                ahead.submit(self._read_ahead, following)
                with self.store(batch) as store:
                    yield store

    def _read_ahead(self, extents: Sequence[Extent]) -> None:
        """Ask for the start of the next batch while this one is worked on. Linux reads only so much for one call."""
        left = READ_AHEAD_BYTES
        with self.store(extents) as store:
            for descriptor, offset, size, _ in store.places.values():
                for start in range(0, min(size, left), READ_AHEAD_STEP):
                    advise(descriptor, offset + start, min(size - start, READ_AHEAD_STEP), "WILLNEED")
                left -= size

    @contextmanager
    def store(self, extents: Iterable[Extent]) -> Generator[Store]:
        with ExitStack() as stack:
            opened, places = {}, {}
            for name, file, offset, size, _ in extents:
                if file not in opened:
                    opened[file] = self._open(file), self.label(file)
                    stack.callback(os.close, opened[file][0])
                places[name] = Place(opened[file][0], offset, size, opened[file][1])
            yield Store(places)

    def _open(self, file: str) -> int:
        try:
            return os.open(self.path / file, os.O_RDONLY)
        except PermissionError as error:
            raise InputError(f"{self.label(file)} cannot be read: {error.strerror}.") from None
