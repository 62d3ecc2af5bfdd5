"""The stage: a hidden, locked folder where an output grows, and from which it is published whole.

It lies beside the output, which then appears by one rename. An output folder that is empty, or that cannot be renamed,
such as a Docker volume, holds the stage itself, and receives its files one by one with the config last.

A run may be killed between any two system calls here, so their order matters. The stage can hold:

    lock      the file that one run at a time locks
    measured/ what a run of the model has found for the plan, such as a transform
    layers/   the codes that a method has chosen
    parts/    shards, with a receipt for each that is finished
    new/      the output, once its files have their names
    ready/    the same while it changes places with an earlier output, and the earlier output afterwards
    old/      the earlier output, where it has to be moved away first
    moving    the names that are moving into the output, written once the earlier output is wholly in old/
    spent/    an earlier output that has been replaced, and only waits to be deleted
"""

import json
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX
from qconvert.errors import InputError, ResourceError
from qconvert.io.paths import is_litter, is_same, names_in
from qconvert.io.system import exchange, is_mounted, sync
from qconvert.output.destination import occupants, refuse_occupied
from qconvert.output.overwrite import added_files, carry_over
from qconvert.output.reserved_names import CONFIGS, STAGE_SUFFIX

_LOCK = "lock"


def part_path(folder: Path, file: str) -> Path:
    """Returns where a shard lies until the whole output has passed, under a name that no loader opens."""
    flat_name = file.replace("%", "%25").replace("/", "%2F")  # two subfolders may use one name
    return folder / f"{flat_name}.part"


def receipt_path(part: Path) -> Path:
    """Returns the path of the receipt which says that a staged shard is finished."""
    return part.with_suffix(".receipt")


class Stage:
    """The stage of one output. Entering it takes the lock, and puts right whatever a killed run left.

    `is_file` says that the output is one file and not a folder. `files` are the names that the output will have.
    """

    def __init__(self, output: Path, is_file: bool, overwrite: bool, files: Collection[str] = ()) -> None:
        self.shown = output  # as the user gave it
        self.output = Path(os.path.realpath(output))
        self.is_file = is_file
        self.overwrite = overwrite
        self.files = files
        self._passed = False
        self._published = False

    @cached_property
    def folder(self) -> Path:
        """The stage's own folder, which is chosen once, at first use."""
        inside = self.output / STAGE_SUFFIX
        beside = self.output.parent / f".{self.output.name}{STAGE_SUFFIX}"
        if self.is_file or not self.output.is_dir():
            return beside
        if inside.exists() or _is_fixed(self.output):
            return inside
        if occupants(self.output) or beside.exists():  # a run resumes where it began
            return beside
        return inside

    @property
    def is_inside_output(self) -> bool:
        return self.folder == self.output / STAGE_SUFFIX

    @property
    def measured(self) -> Path:
        return self.folder / "measured"

    @property
    def layers(self) -> Path:
        return self.folder / "layers"

    @property
    def parts(self) -> Path:
        return self.folder / "parts"

    @property
    def new(self) -> Path:
        return self.folder / "new"

    @property
    def _ready(self) -> Path:
        return self.folder / "ready"

    @property
    def _old(self) -> Path:
        return self.folder / "old"

    @property
    def _moving(self) -> Path:
        return self.folder / "moving"

    @property
    def _spent(self) -> Path:
        return self.folder / "spent"

    def __enter__(self) -> Self:
        from filelock import FileLock, Timeout  # here, so that a dry run does not wait for the import

        if not self.folder.exists():
            self._refuse_occupied(self.files)
        self._lock = FileLock(self.folder / _LOCK, fallback_to_soft=False)  # a soft lock would outlive a kill
        try:
            self._lock.acquire(blocking=False)
        except (Timeout, FileNotFoundError):  # the second, if its holder is just removing the stage
            raise InputError(f"Another qconvert is writing {self.shown}. Wait for it, or choose another -o.") from None
        try:
            self.parts.mkdir(exist_ok=True)
            self._recover()
            self._refuse_occupied(self.files)
        except BaseException:
            self.__exit__(None, None)
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object = None) -> None:
        """Cleans up and unlocks. Finished shards are left for a later run, unless the input itself was bad."""
        try:
            self._recover()
            finished = {part.stem for part in self.parts.glob("*.part") if receipt_path(part).exists()}
            has_work_to_keep = bool(finished) or any(self.layers.glob("*/*")) or any(self.measured.glob("*/*"))
            has_bad_input = isinstance(error, InputError) and not self._passed
            if self._published or has_bad_input or not has_work_to_keep:
                self._discard()
            else:
                self._remove_parts(keep=finished)
        finally:
            self._lock.release()

    def _refuse_occupied(self, files: Collection[str]) -> None:
        refuse_occupied(self.shown, self.is_file, self.overwrite, files)

    def _discard(self) -> None:
        """Deletes the stage. The lock goes last, since from then on another run may take the folder."""
        for name in sorted(os.listdir(self.folder), key=lambda name: name == _LOCK):
            _remove(self.folder / name)
        with suppress(OSError):
            self.folder.rmdir()

    def _remove_parts(self, keep: Collection[str]) -> None:
        for path in self.parts.iterdir():
            if path.stem not in keep:
                _remove(path)

    def reserve(self, keep: Collection[str], size: int) -> None:
        """Deletes all staged shards but those whose stems are in `keep`, and checks that `size` more bytes fit."""
        self._remove_parts(keep)
        free = shutil.disk_usage(self.folder).free
        if free < size:
            raise ResourceError(
                f"{self.shown} needs {size:,} more bytes of disk space, and {free:,} are free. Make room, or move -o."
            )

    def assemble(
        self,
        shards: Mapping[str, Path],
        documents: Mapping[str, Iterable[bytes]],
        copies: Mapping[str, Callable[[Path], None]],
    ) -> Path:
        """Gives every file its name in `new/`, and returns the file or folder that will be published.

        Each mapping is by file name: to a staged shard, to the content, or to a function that copies to a path.
        """
        for file in (*shards, *documents, *copies):
            (self.new / file).parent.mkdir(parents=True, exist_ok=True)
        for file, copy in copies.items():
            copy(self.new / file)
            sync(self.new / file)
        for file, part in shards.items():
            part.rename(self.new / file)
        for file, content in documents.items():  # last, so that no loader takes `new/` for a model before it is one
            self.add(file, content)
        for parent, _, _ in os.walk(self.new):
            sync(Path(parent))
        if self.is_file:
            return self.new / next(iter(shards))
        return self.new

    def add(self, file: str, content: Iterable[bytes]) -> None:
        """Writes one more file of the output, and puts it on the disk."""
        with (self.new / file).open("wb") as handle:
            handle.writelines(content)
        sync(self.new / file)

    def narrow_mode(self, file: str, source: Path) -> None:
        """Takes permissions from a copied file, so that no one can read it who cannot read its source."""
        copy = self.new / file
        mode = stat.S_IMODE(copy.stat().st_mode)
        with suppress(OSError):  # a filesystem without modes
            allowed = source.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR
            copy.chmod(mode & allowed)

    @property
    def assembled(self) -> list[str]:
        """The relative paths of the files that the output has so far."""
        files = [path for path in self.new.rglob("*") if path.is_file() and not is_litter(path.name)]
        return [file.relative_to(self.new).as_posix() for file in files]

    def publish(self) -> None:
        """Gives the assembled output its final name, in place of any earlier one."""
        self._passed = True
        files = self.assembled
        sync(self.new)
        self._refuse_occupied(files)
        self._inherit_from_earlier_output(files)
        if self.is_file:
            (self.new / files[0]).replace(self.output)
        elif self.is_inside_output:
            self._publish_file_by_file()
        elif not self.output.exists():
            self.new.rename(self.output)
        else:
            self._swap_with_earlier_output()
        self._published = True
        sync(self.output if self.is_inside_output else self.output.parent)

    def _inherit_from_earlier_output(self, files: list[str]) -> None:
        """Gives the new output the earlier one's permissions, and the files that the user added to it."""
        if self.output.is_dir():
            leaving = occupants(self.output) if self.is_inside_output else os.listdir(self.output)
            added = added_files(self.output, files)
            carried = [file for file in added if file.partition("/")[0] in leaving]
            carry_over(self.output, carried, self.new)
        elif self.output.exists():
            shutil.copymode(self.output, self.new / files[0])

    def _publish_file_by_file(self) -> None:
        self._old.mkdir()
        _move_out(self.output, occupants(self.output), self._old)
        self._moving.write_text(json.dumps(names_in(self.new)))
        _move_in(self.new, names_in(self.new), self.output)

    def _swap_with_earlier_output(self) -> None:
        # The exchange puts the earlier output here, and in `new/` its shards would be taken back as ours.
        self.new.rename(self._ready)
        if not exchange(self._ready, self.output):
            self.output.rename(self._old)
            self._ready.rename(self.output)

    def _recover(self) -> None:
        """Finishes a publication whose every file has arrived, or else undoes it. Any step may be cut short in turn."""
        self._finish_or_undo_moves()
        self._restore_or_retire_earlier_output()
        self._take_back_shards()
        for path in (self.new, self._old, self._ready, self._spent):
            _remove(path)

    def _finish_or_undo_moves(self) -> None:
        """Settles a publication that was going file by file."""
        if not self._moving.exists():
            return
        if names_in(self.new):
            new_names = json.loads(self._moving.read_text() or "[]")
            arrived = [name for name in occupants(self.output) if name in new_names]
            _move_out(self.output, arrived, self.new)
        elif self._old.exists():
            self._old.rename(self._spent)
        self._moving.unlink()

    def _restore_or_retire_earlier_output(self) -> None:
        """Puts back what is in `old/`, unless the new output has taken its place."""
        if not self._old.exists():
            return
        # While `ready/` is there, the new output has not arrived, whatever folder has the output's name.
        if self.is_inside_output or (self._ready.exists() and self.output.exists()):
            _move_in(self._old, names_in(self._old), self.output)
        elif self.output.exists():
            self._old.rename(self._spent)
        else:
            self._old.rename(self.output)

    def _take_back_shards(self) -> None:
        """Returns finished shards from `new/` to `parts/`, where a later run looks for them."""
        for shard in self.new.rglob("*"):
            part = part_path(self.parts, shard.relative_to(self.new).as_posix())
            if receipt_path(part).exists() and not part.exists():
                shard.rename(part)


def _is_fixed(folder: Path) -> bool:
    """Returns whether the folder itself should stay: it is mounted, in use, or in a parent that we cannot write."""
    return is_mounted(folder) or is_same(folder, Path.cwd()) or not os.access(folder.parent, os.W_OK)


def _move_in(source: Path, names: list[str], output: Path) -> None:
    """Moves files into the output. What loaders open first arrives last, so they never find part of a model."""
    for name in sorted(names, key=_arrival_order):
        (source / name).rename(output / name)


def _move_out(output: Path, names: list[str], destination: Path) -> None:
    """Moves files out of the output. What loaders open first leaves first, so they never find part of a model."""
    for name in sorted(names, key=_arrival_order, reverse=True):
        (output / name).rename(destination / name)


def _arrival_order(name: str) -> tuple[bool, bool, bool]:
    """Returns a key that sorts side files first, then shards, then indexes, then configs."""
    return name in CONFIGS, name.endswith(INDEX_SUFFIX), name.endswith(SUFFIX)


def _remove(path: Path) -> None:
    """Deletes a file or a whole folder, if it exists."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for folder, _, _ in os.walk(path):  # an earlier output's folders may be read-only
        if not os.access(folder, os.W_OK):
            os.chmod(folder, stat.S_IRWXU)
    shutil.rmtree(path)
