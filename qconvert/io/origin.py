"""Origins, which are the places that hold a checkpoint's files, and the origin for a local folder."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import groupby, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from qconvert.errors import InputError, ResourceError
from qconvert.io import limits
from qconvert.io.paths import is_litter, lies_in
from qconvert.io.store import Extent, Place, Store
from qconvert.io.system import advise, descriptor_limit, read_at

READ_AHEAD_BYTES = 256 << 20  # of the next batch
READ_AHEAD_STEP = 1 << 20  # Linux reads ahead only so much for one call
COPY_STEP = 1 << 20
STORES_AT_ONCE = 128  # each may hold this share of the process's descriptors


class Origin(ABC):
    """A place that holds a checkpoint's files, such as a folder or a Hub repository.

    File names are relative and use `/`. An origin can be pickled, to be read on another machine.
    """

    name: str  # of the folder or repository
    is_local = False
    revision: str | None = None
    subfolder = ""  # of a repository: empty, or with a closing slash
    dangling: Sequence[str] = ()  # links to nothing, met while listing `files`
    unreadable: Sequence[str] = ()  # subfolders that could not be listed

    @abstractmethod
    def label(self, file: str) -> str:
        """Returns the name that messages give a file."""

    @property
    @abstractmethod
    def files(self) -> Mapping[str, int]:
        """Maps the name of every file to its size in bytes."""

    def size(self, file: str) -> int | None:
        """Returns a file's size in bytes, or None if there is no such file."""
        return self.files.get(file)

    def leads_outside(self, file: str) -> bool:
        """Returns whether a file is a link to something outside the origin."""
        return False

    @abstractmethod
    def stamp(self, file: str) -> str:
        """Returns text that changes whenever the file does. It describes the file as it was first read."""

    def refuse_changed(self) -> None:  # noqa: B027 (a repository is read at one commit)
        """Raises if any file is no longer what was read from it."""

    @abstractmethod
    def read(self, file: str, offset: int, count: int) -> bytes:
        """Returns `count` bytes of a file, from `offset` on."""

    @abstractmethod
    def copy(self, file: str, destination: Path) -> None:
        """Copies a whole file to a local path."""

    def scratch_size(self, batches: Sequence[Sequence[Extent]]) -> int:
        """Returns the most bytes of disk that streaming these batches takes at one time."""
        return 0

    @abstractmethod
    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        """Yields a store for each batch in turn, which is valid until the next is asked for.

        Any temporary files go in the folder `scratch`.
        """


@contextmanager
def unchanging(*origins: Origin | None) -> Generator[None]:
    """Raises after the block if a file of these origins changed while the block read it.

    That error replaces any that the block raised, since the change is then the true cause.
    """

    def refuse_changed() -> None:
        for origin in origins:
            if origin is not None:
                origin.refuse_changed()

    try:
        yield
    except Exception:
        refuse_changed()
        raise
    refuse_changed()


def is_skipped_folder(name: str) -> bool:
    """Returns whether an origin leaves subfolders of this name out of its files."""
    return name.startswith(".") or name == "__pycache__"


class Folder(Origin):
    """A local folder. It stamps each file at the first read, and refuses to read on if the file changes."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self.shown = path  # as the user gave it
        self.path = path.resolve()
        self.name, self.revision = _name_and_revision(self.path)
        self._stamps: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the stamps on this machine, since mounts of one filesystem differ in how much of a time they keep."""
        return vars(self) | {"_stamps": {}}

    def real(self, file: str) -> str:
        """Returns the name that a file has on the disk. A subclass may show files under other names."""
        return file

    def label(self, file: str) -> str:
        return str(self.shown / file)

    @cached_property
    def files(self) -> Mapping[str, int]:
        """Maps the name of every file to its size in bytes. Listing them also sets `dangling` and `unreadable`."""
        sizes = {}
        dangling = []
        failures: list[OSError] = []
        for parent, names in self._walk(failures):
            for name in names:
                file = self._relative(Path(parent, name))
                size = self.size(file)
                if size is not None:
                    sizes[file] = size
                elif not name.startswith(".") and not os.path.exists(self.path / file):
                    dangling.append(file)
            if len(sizes) > limits.FILES:
                raise InputError(f"{self.shown} holds more than {limits.FILES:,} files. Name the model's own folder.")
        unlisted_folders = [self._relative(Path(error.filename)) for error in failures]
        self.dangling = dangling
        self.unreadable = [f"{folder}/" for folder in unlisted_folders if folder != "lost+found"]
        return sizes

    def _walk(self, failures: list[OSError]) -> Iterator[tuple[str, list[str]]]:
        """Yields each folder with its files' names, in order, and appends to `failures` where one cannot be listed."""
        visited = {self.path, *self.path.parents}  # links are followed, and may loop
        for parent, folders, names in os.walk(self.path, onerror=failures.append, followlinks=True):
            visited.add(Path(parent).resolve())
            visible = [name for name in sorted(folders) if not is_skipped_folder(name)]
            folders[:] = [name for name in visible if Path(parent, name).resolve() not in visited]
            yield parent, sorted(name for name in names if not is_litter(name))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def size(self, file: str) -> int | None:
        path = self.path / file
        return path.stat().st_size if os.path.isfile(path) else None

    def leads_outside(self, file: str) -> bool:
        """Returns whether a file is a link out of the folder, other than the Hub cache's links to its blobs."""
        target = (self.path / file).resolve()
        is_cached_blob = "blobs" in target.parts[-3:-1]
        return not lies_in(target, self.path) and not is_cached_blob

    def stamp(self, file: str) -> str:
        if file in self._stamps:
            return self._stamps[file]
        status = (self.path / file).stat()
        return self._stamps.setdefault(file, _stamp_of(status))  # another thread may have stamped it meanwhile

    def refuse_changed(self) -> None:
        for file in list(self._stamps):
            self._check_stamp(file, (self.path / file).stat())

    def _check_stamp(self, file: str, status: os.stat_result) -> None:
        """Raises if a file's status differs from its first stamp. A file that has none is stamped now."""
        stamp = _stamp_of(status)
        first_stamp = self._stamps.setdefault(file, stamp)
        if stamp != first_stamp:
            raise ResourceError(f"{self.label(file)} changed during the run. Run the command again.")

    def read(self, file: str, offset: int, count: int) -> bytes:
        with open(self._open(file), "rb") as handle:
            handle.seek(offset)
            return handle.read(count)

    def copy(self, file: str, destination: Path) -> None:
        self.stamp(file)
        shutil.copyfile(self.path / file, destination)
        self._check_stamp(file, (self.path / file).stat())

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        with ThreadPoolExecutor(1) as background:
            for batch, next_batch in zip_longest(batches, batches[1:], fillvalue=()):
                background.submit(self._read_ahead, next_batch)
                with self.store(batch, scratch) as store:
                    yield store

    def _read_ahead(self, extents: Sequence[Extent]) -> None:
        """Asks the system to cache the start of the next batch, while the present one is worked on."""
        budget = READ_AHEAD_BYTES
        for file, file_extents in groupby(extents, attrgetter("file")):
            with open(self._open(file), "rb", buffering=0) as handle:
                for offset, size in _joined_ranges(file_extents):
                    for start in range(0, min(size, budget), READ_AHEAD_STEP):
                        advise(handle.fileno(), offset + start, min(size - start, READ_AHEAD_STEP), "WILLNEED")
                    budget -= size

    @contextmanager
    def store(self, extents: Sequence[Extent], scratch: Path | None = None) -> Generator[Store]:
        """Opens a store of these tensors.

        If they lie in more files than may be open, those in the files that hold least are copied into one spool file.
        """
        bytes_by_file: Counter[str] = Counter()
        for extent in extents:
            bytes_by_file[extent.file] += extent.size
        most_files = max(descriptor_limit() // STORES_AT_ONCE, 2)
        with ExitStack() as stack:
            open_files = {}
            for file, _ in bytes_by_file.most_common(most_files):
                handle = stack.enter_context(open(self._open(file), "rb", buffering=0))
                open_files[file] = (handle.fileno(), self.label(file))
            places = {}
            spool = None
            for extent in extents:
                if extent.file in open_files:
                    descriptor, label = open_files[extent.file]
                    places[extent.name] = Place(descriptor, extent.offset, extent.size, label)
                    continue
                if spool is None:
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                places[extent.name] = self._append(spool, extent)
            yield Store(places)

    def _append(self, spool: IO[bytes], extent: Extent) -> Place:
        """Copies a tensor to the end of a spool file, and returns its place there."""
        place = Place(spool.fileno(), spool.tell(), extent.size, self.label(extent.file))
        with open(self._open(extent.file), "rb", buffering=0) as handle:
            for start in range(0, extent.size, COPY_STEP):
                count = min(extent.size - start, COPY_STEP)
                spool.write(read_at(handle.fileno(), count, extent.offset + start))
        spool.flush()
        return place

    def _open(self, file: str) -> int:
        """Returns a descriptor of a file. Every read starts here, so none is of a file that has since been replaced."""
        try:
            descriptor = os.open(self.path / file, os.O_RDONLY)
        except PermissionError as error:
            raise InputError(f"{self.label(file)} cannot be read: {error.strerror}.") from None
        try:
            self._check_stamp(file, os.fstat(descriptor))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


def _joined_ranges(extents: Iterable[Extent]) -> Iterator[tuple[int, int]]:
    """Yields the offset and size of each run of extents that lie end to end in one file."""
    start = end = 0
    for extent in sorted(extents, key=attrgetter("offset")):
        if extent.offset != end:
            yield start, end - start
            start = extent.offset
        end = extent.offset + extent.size
    yield start, end - start


def _name_and_revision(folder: Path) -> tuple[str, str | None]:
    """Returns the Hub id and commit of a snapshot in the Hub's cache, or else the folder's name and None."""
    repository_type, *hub_id = folder.parent.parent.name.split("--")
    if folder.parent.name == "snapshots" and repository_type == "models":
        return "/".join(hub_id), folder.name
    return folder.name, None


def _stamp_of(status: os.stat_result) -> str:
    """Returns a file's size and times. The change time catches a rename, and an edit that restores the other time."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
