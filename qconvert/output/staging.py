"""The stage: a hidden, locked folder where an output grows, and from which it is published whole.

It lies beside the output, which then appears by one rename. An output folder that is empty, or that cannot be renamed,
such as a Docker volume, holds the stage itself, and receives its files one by one with the config last.
"""

import json
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX
from qconvert.errors import InputError, ResourceError
from qconvert.io.system import exchange, is_mounted, sync
from qconvert.output.destination import STAGE_SUFFIX, contents, refuse_occupied
from qconvert.output.overwrite import CONFIGS, added_files, carry_over


def part_path(folder: Path, file: str) -> Path:
    """Until the whole output has passed, a shard has a name that no loader opens."""
    return folder / f"{file.replace('%', '%25').replace('/', '%2F')}.part"  # two subfolders may use one name


def receipt_path(part: Path) -> Path:
    return part.with_suffix(".receipt")


class Stage:
    """It holds `layers/` (chosen codes), `parts/` (shards and receipts), `new/` (the output) and `old/` (the last)."""

    def __init__(self, output: Path, is_file: bool, overwrite: bool, files: Collection[str] = ()) -> None:
        self.shown, self.output = output, Path(os.path.realpath(output))
        self.is_file, self.overwrite, self.files = is_file, overwrite, files
        inner, outer = self.output / STAGE_SUFFIX, self.output.parent / f".{self.output.name}{STAGE_SUFFIX}"
        self.inside = not is_file and self.output.is_dir()
        if self.inside and not inner.exists() and not _is_fixed(self.output):
            self.inside = not contents(self.output) and not outer.exists()  # a run resumes where it began
        self.folder = inner if self.inside else outer
        self.parts, self.new, self.old = (self.folder / name for name in ("parts", "new", "old"))
        self.layers = self.folder / "layers"
        self._moving = self.folder / "moving"  # names what is moving in, once the earlier output is wholly in old/
        self._ready, self._spent = self.folder / "ready", self.folder / "spent"  # never read again after a fault
        self._published = self._passed = False

    def __enter__(self) -> Self:
        from filelock import FileLock, Timeout  # here, so that a dry run does not wait for the import

        if not self.folder.exists():
            refuse_occupied(self.shown, self.is_file, self.overwrite, self.files)
        self._lock = FileLock(self.folder / "lock", fallback_to_soft=False)  # a soft lock would outlive a kill
        try:
            self._lock.acquire(blocking=False)
        except (Timeout, FileNotFoundError):  # the second, if its holder is just removing the stage
            raise InputError(f"Another qconvert is writing {self.shown}. Wait for it, or choose another -o.") from None
        try:
            self.parts.mkdir(exist_ok=True)
            self._settle()
            refuse_occupied(self.shown, self.is_file, self.overwrite, self.files)
        except BaseException:
            self.__exit__(None, None)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        """Finished shards are left for a later run, unless the input itself was bad."""
        try:
            self._settle()
            sealed = {part.stem for part in self.parts.glob("*.part") if receipt_path(part).exists()}
            has_work = sealed or any(self.layers.glob("*/*"))
            if self._published or (isinstance(error, InputError) and not self._passed) or not has_work:
                self._discard()
            else:
                self._clear(keep=sealed)
        finally:
            self._lock.release()

    def _discard(self) -> None:
        """The lock goes last, since from then on another run may take the folder."""
        for name in sorted(os.listdir(self.folder), key=lambda name: name == "lock"):
            _remove(self.folder / name)
        with suppress(OSError):
            self.folder.rmdir()

    def _clear(self, keep: Collection[str]) -> None:
        for path in self.parts.iterdir():
            if path.stem not in keep:
                _remove(path)

    def reserve(self, keep: Collection[str], size: int) -> None:
        """Drop all but the named shards, and check that `size` more bytes fit."""
        self._clear(keep)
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
        """Give every file its name, in `new/`, and return what will be published."""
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
        return self.new / next(iter(shards)) if self.is_file else self.new

    def add(self, file: str, content: Iterable[bytes]) -> None:
        with (self.new / file).open("wb") as handle:
            handle.writelines(content)
        sync(self.new / file)

    def narrow_mode(self, file: str, source: Path) -> None:
        """Let no one read the copy who may not read its source."""
        mode = (self.new / file).stat().st_mode
        with suppress(OSError):  # a filesystem without modes
            (self.new / file).chmod(stat.S_IMODE(mode) & (source.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR))

    @property
    def assembled(self) -> list[str]:
        return [path.relative_to(self.new).as_posix() for path in self.new.rglob("*") if path.is_file()]

    def publish(self) -> None:
        self._passed, files = True, self.assembled
        sync(self.new)
        refuse_occupied(self.shown, self.is_file, self.overwrite, files)
        if self.output.is_dir():
            moved = contents(self.output) if self.inside else os.listdir(self.output)
            added = added_files(self.output, files, STAGE_SUFFIX)
            carry_over(self.output, [file for file in added if file.partition("/")[0] in moved], self.new)
        elif self.output.exists():
            shutil.copymode(self.output, self.new / files[0])
        if self.is_file:
            next(self.new.iterdir()).replace(self.output)
        elif self.inside:
            self.old.mkdir()
            _move(self.output, contents(self.output), self.old, leaving=True)
            self._moving.write_text(json.dumps(os.listdir(self.new)))
            _move(self.new, os.listdir(self.new), self.output, leaving=False)
        elif not self.output.exists():
            self.new.rename(self.output)
        else:
            # The exchange puts the earlier output here, and in `new/` its shards would be taken back as ours.
            self.new.rename(self._ready)
            if not exchange(self._ready, self.output):
                self.output.rename(self.old)
                self._ready.rename(self.output)
        self._published = True
        sync(self.output if self.inside else self.output.parent)

    def _settle(self) -> None:
        """Finish a publication whose every file has arrived, or else undo it. Each step can be cut short in turn."""
        if self._moving.exists() and not os.listdir(self.new):
            if self.old.exists():
                self.old.rename(self._spent)
            self._moving.unlink()
        elif self._moving.exists():
            ours = json.loads(self._moving.read_text() or "[]")
            _move(self.output, [name for name in contents(self.output) if name in ours], self.new, leaving=True)
            self._moving.unlink()
        if self.old.exists() and (self.inside or (self._ready.exists() and self.output.exists())):
            _move(self.old, os.listdir(self.old), self.output, leaving=False)
        elif self.old.exists():
            self.old.rename(self._spent if self.output.exists() else self.output)
        for shard in self.new.rglob("*"):
            part = part_path(self.parts, shard.relative_to(self.new).as_posix())
            if receipt_path(part).exists() and not part.exists():
                shard.rename(part)
        for path in (self.new, self.old, self._ready, self._spent):
            _remove(path)


def _is_fixed(folder: Path) -> bool:
    """Whether the folder itself should stay: it is mounted, in use, or in a parent that we cannot write."""
    return is_mounted(folder) or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)


def _move(source: Path, names: list[str], target: Path, leaving: bool) -> None:
    """What loaders open first arrives last and leaves first, so they never find part of a model."""

    def rank(name: str) -> int:
        return 3 if name in CONFIGS else 2 if name.endswith(INDEX_SUFFIX) else int(name.endswith(SUFFIX))

    for name in sorted(names, key=rank, reverse=leaving):
        (source / name).rename(target / name)


def _remove(path: Path) -> None:
    if path.is_dir():
        for folder, _, _ in os.walk(path):  # an earlier output's folders may be read-only
            if not os.access(folder, os.W_OK):
                os.chmod(folder, 0o700)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
