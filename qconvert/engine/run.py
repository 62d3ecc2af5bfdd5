"""Running jobs and rounds of checks on this machine."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

from safetensors import safe_open

from qconvert.backends.select import Device
from qconvert.checkpoint.header import read_header
from qconvert.checkpoint.origin import Folder, Origin
from qconvert.checkpoint.store import Place, Store, advise, write_at
from qconvert.engine.check import Outcome, check_wave
from qconvert.engine.convert import convert_wave
from qconvert.engine.pool import Pool
from qconvert.engine.receipts import part_path, save_receipt
from qconvert.errors import ResourceError
from qconvert.plan.plan import Job, Output
from qconvert.plan.verify import Round

Advance = Callable[[int], None]
LARGE_BYTES, WAVES_IN_WRITE_BACK = 1 << 18, 8


class _Disk(ThreadPoolExecutor):
    """One more thread, which waits on the disk so that workers need not."""

    def __init__(self) -> None:
        super().__init__(1)
        self._failure: Exception | None = None

    def later(self, step: Callable[[], None]) -> Future[None]:
        """The kernel reports a lost write once only, so after a failure no later step is taken."""

        def take() -> None:
            self.check()
            try:
                step()
            except Exception as error:
                self._failure = error
                raise

        return self.submit(take)

    def check(self) -> None:
        if self._failure:
            raise self._failure


def run_jobs(
    jobs: Sequence[tuple[Job, str]],
    origin: Origin,
    folder: Path,
    device: Device,
    advance: Advance | None = None,
    scratch: Path | None = None,
) -> list[list[Outcome]]:
    """Convert and check each job, given with its fingerprint, leaving its shard and its receipt in `folder`."""
    search = any(job.rule.name == "search" for job, _ in jobs)
    with Pool(device, advance, search) as pool, _Disk() as disk:

        def in_turn(some: Sequence[tuple[Job, str]]) -> list[list[Outcome]]:
            batches = [wave.extents for job, _ in some for wave in job.waves]
            with closing(origin.stream(batches, scratch or folder)) as sources:
                return [_run_job(pool, disk, sources, folder, *each) for each in some]

        # Local shards are made side by side. A download is one stream, which fetches ahead from shard to shard.
        local = isinstance(origin, Folder)
        results = pool.map(lambda _, each: in_turn([each])[0], jobs) if local else in_turn(jobs)
    disk.check()
    return results


def _create(path: Path) -> int:
    # A new inode: a dead run's worker, should it wake, writes to a file that no longer has this name.
    path.with_suffix(".receipt").unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)


def _run_job(
    pool: Pool, disk: _Disk, sources: Iterator[Store], folder: Path, job: Job, fingerprint: str
) -> list[Outcome]:
    descriptor, outcomes, syncing = _create(part_path(folder, job)), [], None
    verified = deque[list[Place]](maxlen=WAVES_IN_WRITE_BACK)
    try:
        output = _begin(descriptor, job.shard)
        for wave in job.waves:
            disk.check()
            source = next(sources)
            known = convert_wave(pool, source, output, wave.tasks, job.rule)
            if syncing is None or syncing.done():
                syncing = disk.later(partial(os.fsync, descriptor))
            outcomes += check_wave(pool, output, source, wave.checks, known)
            # Letting verified pages go gives the next wave warm memory, and keeps the source cached. Asking starts
            # their write-back, and only asking again frees them. Small tensors stay, as they share pages with others.
            places = (output.places[task.target.data.tensor.name] for task in wave.tasks)
            verified.append([place for place in places if place.size >= LARGE_BYTES])
            for place in chain(*verified):
                advise(descriptor, place.offset, place.size, "DONTNEED")
        disk.later(partial(_seal, descriptor, folder, job, fingerprint, outcomes))
    finally:
        disk.submit(os.close, descriptor)
    return outcomes


def _begin(descriptor: int, planned: Output) -> Store:
    """Tensors are placed by the header as it is read back."""
    file, size = planned.file, planned.size
    os.ftruncate(descriptor, size)
    advise(descriptor, 0, 0, "RANDOM")  # reading ahead would fetch what has been verified and let go
    write_at(descriptor, planned.head, 0)
    shard = read_header(file, file, size, lambda offset, count: os.pread(descriptor, count, offset))
    return Store(
        {name: Place(descriptor, shard.offsets[name], tensor.nbytes, file) for name, tensor in shard.tensors.items()}
    )


def _seal(descriptor: int, folder: Path, job: Job, fingerprint: str, outcomes: list[Outcome]) -> None:
    os.fsync(descriptor)
    advise(descriptor, 0, 0, "DONTNEED")
    path = part_path(folder, job)
    if os.pread(descriptor, len(job.shard.head), 0) != job.shard.head or not os.path.samestat(
        os.fstat(descriptor), path.stat()
    ):
        raise ResourceError(f"{path} changed while it was being written. Run the command again.")
    with safe_open(path, "numpy"):
        save_receipt(folder, job, fingerprint, outcomes)


def run_rounds(
    rounds: Sequence[Round], candidate: Origin, reference: Origin | None, device: Device, advance: Advance | None = None
) -> list[Outcome]:
    outcomes = []
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(device, advance))
        own = stack.enter_context(closing(candidate.stream([each.candidate_extents for each in rounds], None)))
        other = None
        if reference:
            other = stack.enter_context(closing(reference.stream([each.reference_extents for each in rounds], None)))
        for each in rounds:
            outcomes += check_wave(pool, next(own), next(other) if other else None, each.checks, {})
    return outcomes
