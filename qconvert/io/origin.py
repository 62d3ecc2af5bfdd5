"""Origins: places that hold a checkpoint's files. This one is a local folder."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import groupby, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from qconvert.errors import InputError, ResourceError
from qconvert.io import limits
from qconvert.io.store import Extent, Place, Store
from qconvert.io.system import advise, descriptor_limit, read_at

READ_AHEAD_BYTES, READ_AHEAD_STEP = 256 << 20, 1 << 20
COPY_STEP = 1 << 20
STORES_AT_ONCE = 128  # each may hold this share of the process's descriptors


class Origin(ABC):
    """File names are relative and use `/`. An origin can be pickled, to be read on another machine."""

    name: str  # of the folder or repository
    is_local = False
    revision: str | None = None
    subfolder = ""  # of a repository: empty, or with a closing slash
    dangling: Sequence[str] = ()  # links to nothing, met while listing `files`
    unreadable: Sequence[str] = ()  # subfolders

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
        """Text that changes whenever the file does. It is of the file as it was first read."""

    def refuse_changed(self) -> None:  # noqa: B027 (a repository is read at one commit)
        """Fail if any file is no longer what was read from it."""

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


@contextmanager
def unchanging(*origins: Origin | None) -> Generator[None]:
    """Around work that reads them. A file that changed is also the true cause of any error that the work meets."""
    try:
        yield
    except Exception:
        for origin in filter(None, origins):
            origin.refuse_changed()
        raise
    for origin in filter(None, origins):
        origin.refuse_changed()


class Folder(Origin):
    is_local = True

    def __init__(self, path: Path) -> None:
        self.shown, self.path = path, path.resolve()
        self.name = self.path.name
        self._stamps: dict[str, str] = {}
        # A snapshot in the Hub cache is named by its commit.
        repository = self.path.parent.parent.name.split("--")
        if self.path.parent.name == "snapshots" and repository[0] == "models":
            self.name, self.revision = "/".join(repository[1:]), self.path.name

    def __getstate__(self) -> dict[str, Any]:
        """Stamps stay on this machine, since mounts of one filesystem differ in how much of a time they keep."""
        return vars(self) | {"_stamps": {}}

    def real(self, file: str) -> str:
        """Its name on the disk."""
        return file

    def label(self, file: str) -> str:
        return str(self.shown / file)

    @cached_property
    def files(self) -> Mapping[str, int]:
        found, dangling, seen, failures = {}, [], {self.path, *self.path.parents}, list[OSError]()
        for parent, folders, names in os.walk(self.path, onerror=failures.append, followlinks=True):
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
        closed = (Path(error.filename).relative_to(self.path).as_posix() for error in failures)
        self.dangling, self.unreadable = dangling, [f"{name}/" for name in closed if name != "lost+found"]
        return found

    def size(self, file: str) -> int | None:
        path = self.path / file
        return path.stat().st_size if os.path.isfile(path) else None

    def leads_outside(self, file: str) -> bool:
        """Whether it is a link out of the folder, other than the Hub cache's links to its blobs."""
        target = (self.path / file).resolve()
        return not target.is_relative_to(self.path) and "blobs" not in target.parts[-3:-1]

    def stamp(self, file: str) -> str:
        return self._stamps.get(file) or self._stamps.setdefault(file, _stamp((self.path / file).stat()))

    def refuse_changed(self) -> None:
        for file in list(self._stamps):
            self._refuse_other(file, (self.path / file).stat())

    def _refuse_other(self, file: str, status: os.stat_result) -> None:
        if self._stamps.setdefault(file, _stamp(status)) != _stamp(status):
            raise ResourceError(f"{self.label(file)} changed during the run. Run the command again.")

    def read(self, file: str, offset: int, count: int) -> bytes:
        with open(self._open(file), "rb") as handle:
            handle.seek(offset)
            return handle.read(count)

    def copy(self, file: str, destination: Path) -> None:
        self.stamp(file)
        shutil.copyfile(self.path / file, destination)
        self._refuse_other(file, (self.path / file).stat())

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        with ThreadPoolExecutor(1) as ahead:
            for batch, following in zip_longest(batches, batches[1:], fillvalue=()):
                ahead.submit(self._read_ahead, following)
                with self.store(batch, scratch) as store:
                    yield store

    def _read_ahead(self, extents: Sequence[Extent]) -> None:
        """Ask for the start of the next batch while this one is worked on. Linux reads only so much for one call."""
        left = READ_AHEAD_BYTES
        for file, some in groupby(extents, attrgetter("file")):
            with open(self._open(file), "rb", 0) as handle:
                for _, _, offset, size, *_ in some:
                    for start in range(0, min(size, left), READ_AHEAD_STEP):
                        advise(handle.fileno(), offset + start, min(size - start, READ_AHEAD_STEP), "WILLNEED")
                    left -= size

    @contextmanager
    def store(self, extents: Sequence[Extent], scratch: Path | None = None) -> Generator[Store]:
        """Where they lie in more files than may be open, those of the files that hold least are copied into one."""
        sizes = Counter[str]()
        for extent in extents:
            sizes[extent.file] += extent.size
        with ExitStack() as stack:
            opened, places, spool = {}, {}, None
            for file, _ in sizes.most_common(max(descriptor_limit() // STORES_AT_ONCE, 2)):
                opened[file] = stack.enter_context(open(self._open(file), "rb", 0)).fileno(), self.label(file)
            for name, file, offset, size, *_ in extents:
                if file in opened:
                    places[name] = Place(opened[file][0], offset, size, opened[file][1])
                else:
                    spool = spool or stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                    places[name] = self._append(spool, file, offset, size)
            yield Store(places)

    def _append(self, spool: IO[bytes], file: str, offset: int, size: int) -> Place:
        place = Place(spool.fileno(), spool.tell(), size, self.label(file))
        with open(self._open(file), "rb", 0) as handle:
            for start in range(0, size, COPY_STEP):
                spool.write(read_at(handle.fileno(), min(size - start, COPY_STEP), offset + start))
        spool.flush()
        return place

    def _open(self, file: str) -> int:
        """Every read starts here, so none is of another file than the one whose header was read."""
        try:
            descriptor = os.open(self.path / file, os.O_RDONLY)
        except PermissionError as error:
            raise InputError(f"{self.label(file)} cannot be read: {error.strerror}.") from None
        try:
            self._refuse_other(file, os.fstat(descriptor))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


def _stamp(status: os.stat_result) -> str:
    """The change time catches a rename, and an edit that restores the modification time."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
