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
from qconvert.io.system import advise, flush, read_at, start_writing_back, trim_heap, write_at
from qconvert.output.staging import receipt_path

SYNC_BYTES = 32 << 20  # a shard is synced whenever it has grown by this much
LARGE_TENSOR_BYTES = 1 << 18  # the pages of a smaller tensor stay in the cache
BATCHES_IN_WRITE_BACK = 8  # the pages of this many verified batches may still be on their way to the disk
Step = Callable[[], None]
_ONE_AT_A_TIME = threading.Lock()


class Syncer(ThreadPoolExecutor):
    """Threads that wait on the disk so that workers need not. Files sync side by side, and share flushes."""

    def __init__(self, workers: int) -> None:
        super().__init__(2 * workers)  # for each worker's shard, and the one that it has just left
        self.open_files = threading.Semaphore(4 * workers)  # or small shards would pile up behind a slow disk
        self._failure: Exception | None = None
        self._queue_lock = threading.Lock()

    def enqueue(self, steps: deque[Step], step: Step) -> None:
        """Adds a step to one file's queue, which one thread at a time runs in order."""
        with self._queue_lock:
            steps.append(step)
            if len(steps) == 1:
                self.submit(self._drain, steps)

    def _drain(self, steps: deque[Step]) -> None:
        """Runs a file's steps until none is left. Each stays queued while it runs, so no second thread is started."""
        while True:
            step = steps[0]
            try:
                step()
            except Exception as error:
                if self._failure is None:
                    self._failure = error
            with self._queue_lock:
                steps.popleft()
                if not steps:
                    return

    def check(self) -> None:
        """Raises the first error that any step met."""
        if self._failure is not None:
            raise self._failure


class ShardFile(Store):
    """A new shard, open for writing its tensors and reading them back.

    It is created at `path`, with the header `head` and `size` bytes in all. Messages call it `file`.
    """

    def __init__(self, path: Path, file: str, head: bytes, size: int, syncer: Syncer) -> None:
        self._path = path
        self._head = head
        self._syncer = syncer
        self._unsynced_bytes = 0
        self._steps: deque[Step] = deque()
        self._verified_batches: deque[list[Place]] = deque(maxlen=BATCHES_IN_WRITE_BACK)
        self._descriptor = _create_anew(path)
        syncer.open_files.acquire()
        try:
            super().__init__(self._write_head(file, size))
        except BaseException:
            self.close()
            raise

    def _write_head(self, file: str, size: int) -> dict[str, Place]:
        """Sizes the file, writes its header, and returns each tensor's place by that header as it is read back."""
        os.ftruncate(self._descriptor, size)
        advise(self._descriptor, 0, 0, "RANDOM")  # reading ahead would fetch what has been verified and let go
        write_at(self._descriptor, self._head, 0)
        shard = read_header(file, label=file, size=size, read=self._read_range)
        self._tensors = shard.tensors
        ends = (*shard.starts[1:], size)
        return {
            name: Place(self._descriptor, start, end - start, file)
            for name, start, end in zip(shard.listed, shard.starts, ends, strict=False)
        }

    def _read_range(self, offset: int, count: int) -> bytes:
        return read_at(self._descriptor, count, offset)

    def grew(self, size: int) -> None:
        """Notes that about `size` more bytes were written, and starts a sync when enough have been."""
        self._unsynced_bytes += size  # with no lock, since a miscount only moves a sync
        if self._unsynced_bytes >= SYNC_BYTES and not self._steps:
            self._unsynced_bytes = 0
            self._syncer.enqueue(self._steps, partial(start_writing_back, self._descriptor))

    def release(self, names: Iterable[str]) -> None:
        """Drops a verified batch's pages from the cache, which gives the next warm memory and keeps the source cached.

        Only pages that are on the disk can go, so each is asked for several times. Small tensors stay: they share pages
        with others, which would have to be read back to be written.
        """
        places = [self.places[name] for name in names]
        self._verified_batches.append([place for place in places if place.size >= LARGE_TENSOR_BYTES])
        for place in chain(*self._verified_batches):  # unpacked at once, since other workers append meanwhile
            advise(self._descriptor, place.offset, place.size, "DONTNEED")

    def seal(self, digests: Mapping[str, int], then: Step) -> None:
        """Stores each tensor's digest in the header, and starts the last sync.

        `then` is called, in another thread, once the whole file is on the disk and the library has opened it.
        """
        tensor_digests = ((tensor, digests[name]) for name, tensor in self._tensors.items())
        self._head = with_digests(self._head, tensor_digests)
        write_at(self._descriptor, self._head, 0)
        # The next shard begins while this one syncs, and these may describe 100,000 tensors.
        self._tensors = {}
        self.places = {}
        self._syncer.enqueue(self._steps, partial(self._finish, then))

    def _finish(self, then: Step) -> None:
        self._syncer.check()  # the kernel reports a lost write once only, so this sync might pass
        flush(self._descriptor)
        advise(self._descriptor, 0, 0, "DONTNEED")
        is_same_file = os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        if not is_same_file or self._read_range(0, len(self._head)) != self._head:
            raise ResourceError(f"{self._path} changed while it was being written. Run the command again.")
        # A header of 100,000 tensors takes much memory to parse, which the allocator would then keep.
        with _ONE_AT_A_TIME:
            with safe_open(self._path, "numpy"):
                pass  # it raises if the library cannot read the file
            trim_heap()
        then()

    def close(self) -> None:
        """Closes the file once the steps that are queued for it have run."""
        self._syncer.enqueue(self._steps, partial(os.close, self._descriptor))
        self._syncer.enqueue(self._steps, self._syncer.open_files.release)


def _create_anew(path: Path) -> int:
    """Deletes any earlier shard at this path, its receipt first, and returns the descriptor of a new empty file.

    The inode is new so that a dead run's worker, should it wake, writes to a file that no longer has this name.
    """
    receipt_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
