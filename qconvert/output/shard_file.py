"""A shard while it is written: syncing it as it grows, and letting its verified pages go."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from safetensors import safe_open

from qconvert.errors import ResourceError
from qconvert.io.header import read_header
from qconvert.io.store import Place, Store
from qconvert.io.stored_digests import with_digests
from qconvert.io.system import advise, read_at, write_at
from qconvert.output.staging import receipt_path

SYNC_BYTES = 32 << 20
LARGE_BYTES, BATCHES_IN_WRITE_BACK = 1 << 18, 8
Step = Callable[[], None]


class Syncer(ThreadPoolExecutor):
    """More threads, which wait on the disk so that workers need not. Files sync side by side, and share flushes."""

    def __init__(self, workers: int) -> None:
        super().__init__(2 * workers)  # for each worker's shard, and the one that it has just left
        self.open_files = threading.Semaphore(4 * workers)  # or small shards would pile up behind a slow disk
        self._failure: Exception | None = None
        self._queueing = threading.Lock()

    def later(self, steps: deque[Step], step: Step) -> None:
        """Add to one file's steps, which one thread takes in order."""
        with self._queueing:
            steps.append(step)
            if len(steps) == 1:
                self.submit(self._take, steps)

    def _take(self, steps: deque[Step]) -> None:
        while True:
            try:
                steps[0]()
            except Exception as error:
                self._failure = self._failure or error
            with self._queueing:
                steps.popleft()
                if not steps:
                    return

    def check(self) -> None:
        if self._failure:
            raise self._failure


class ShardFile(Store):
    def __init__(self, path: Path, file: str, head: bytes, size: int, syncer: Syncer) -> None:
        self._path, self._head, self._syncer = path, head, syncer
        self._unsynced = 0
        self._steps = deque[Step]()
        self._verified = deque[list[Place]](maxlen=BATCHES_IN_WRITE_BACK)
        # A new inode: a dead run's worker, should it wake, writes to a file that no longer has this name.
        receipt_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        syncer.open_files.acquire()
        try:
            super().__init__(self._begin(file, size))
        except BaseException:
            self.close()
            raise

    def _begin(self, file: str, size: int) -> dict[str, Place]:
        """Tensors are placed by the header as it is read back."""
        os.ftruncate(self._descriptor, size)
        advise(self._descriptor, 0, 0, "RANDOM")  # reading ahead would fetch what has been verified and let go
        write_at(self._descriptor, self._head, 0)
        shard = read_header(file, file, size, lambda offset, count: read_at(self._descriptor, count, offset))
        self._tensors = shard.tensors
        return {
            name: Place(self._descriptor, shard.offsets[name], tensor.nbytes, file)
            for name, tensor in shard.tensors.items()
        }

    def grew(self, size: int) -> None:
        """By about so many bytes."""
        self._unsynced += size  # with no lock, since a miscount only moves a sync
        if self._unsynced >= SYNC_BYTES and not self._steps:
            self._unsynced = 0
            self._syncer.later(self._steps, partial(os.fsync, self._descriptor))

    def release(self, names: Iterable[str]) -> None:
        """Letting a batch's verified pages go gives the next one warm memory, and keeps the source cached.

        Only pages that are on the disk can go, so each is asked for several times. Small tensors stay: they share pages
        with others, which would have to be read back to be written.
        """
        self._verified.append([place for name in names if (place := self.places[name]).size >= LARGE_BYTES])
        for place in chain(*self._verified):
            advise(self._descriptor, place.offset, place.size, "DONTNEED")

    def seal(self, digests: Mapping[str, int], then: Step) -> None:
        """`then` is called once the whole file is on the disk, and the library has opened it."""
        self._head = with_digests(self._head, ((tensor, digests[name]) for name, tensor in self._tensors.items()))
        write_at(self._descriptor, self._head, 0)

        def step() -> None:
            self._syncer.check()  # the kernel reports a lost write once only, so this sync might pass
            os.fsync(self._descriptor)
            advise(self._descriptor, 0, 0, "DONTNEED")
            same = os.path.samestat(os.fstat(self._descriptor), self._path.stat())
            if not same or read_at(self._descriptor, len(self._head), 0) != self._head:
                raise ResourceError(f"{self._path} changed while it was being written. Run the command again.")
            with safe_open(self._path, "numpy"):
                then()

        self._syncer.later(self._steps, step)

    def close(self) -> None:
        self._syncer.later(self._steps, partial(os.close, self._descriptor))
        self._syncer.later(self._steps, self._syncer.open_files.release)
