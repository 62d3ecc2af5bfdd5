"""Running jobs and rounds of checks on this machine."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from safetensors import safe_open

from qconvert.backends.select import Device
from qconvert.checkpoint.header import read_header
from qconvert.checkpoint.origin import Origin
from qconvert.checkpoint.store import Place, Store, advise, write_at
from qconvert.engine.check import Outcome, check_wave
from qconvert.engine.convert import convert_wave
from qconvert.engine.pool import Pool
from qconvert.engine.receipts import part_path, save_receipt
from qconvert.errors import ResourceError
from qconvert.plan.plan import Job
from qconvert.plan.verify import Round

Advance = Callable[[int], None]


def run_jobs(
    jobs: Sequence[tuple[Job, str]],
    origin: Origin,
    folder: Path,
    device: Device,
    advance: Advance | None = None,
    scratch: Path | None = None,
) -> list[list[Outcome]]:
    """Convert and check each job, given with its fingerprint, leaving its shard and its receipt in `folder`."""
    results = []
    batches = [wave.extents for job, _ in jobs for wave in job.waves]
    # One more thread waits on the disk, so that syncing overlaps the work that follows.
    with (
        Pool(device, advance) as pool,
        closing(origin.stream(batches, scratch or folder)) as sources,
        ThreadPoolExecutor(1) as disk,
    ):
        waiting: list[Future[None]] = []
        for job, fingerprint in jobs:
            descriptor = _create(part_path(folder, job), job)
            try:
                results.append(_run_job(pool, job, descriptor, sources, disk, waiting))
                waiting.append(disk.submit(_seal, descriptor, folder, job, fingerprint, results[-1], list(waiting)))
            finally:
                disk.submit(os.close, descriptor)
        for future in waiting:
            future.result()
    return results


def _create(path: Path, job: Job) -> int:
    # A new inode: a dead run's worker, should it wake, writes to a file that no longer has this name.
    path.with_suffix(".receipt").unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)


def _run_job(
    pool: Pool,
    job: Job,
    descriptor: int,
    sources: Iterator[Store],
    disk: ThreadPoolExecutor,
    waiting: list[Future[None]],
) -> list[Outcome]:
    file, size, outcomes = job.shard.file, job.shard.size, []
    os.ftruncate(descriptor, size)
    write_at(descriptor, job.shard.head, 0)
    shard = read_header(file, file, size, lambda offset, count: os.pread(descriptor, count, offset))
    output = Store(
        {name: Place(descriptor, shard.offsets[name], tensor.nbytes, file) for name, tensor in shard.tensors.items()}
    )
    for wave in job.waves:
        source = next(sources)
        convert_wave(pool, source, output, wave.tasks, job.rule)
        while waiting and waiting[0].done():
            waiting.pop(0).result()
        if not waiting:
            waiting.append(disk.submit(os.fsync, descriptor))
        outcomes += check_wave(pool, output, source, wave.checks)
        # Letting verified pages go gives the next wave warm memory, and keeps the source cached.
        advise(descriptor, 0, 0, "DONTNEED")
    return outcomes


def _seal(
    descriptor: int, folder: Path, job: Job, fingerprint: str, outcomes: list[Outcome], earlier: list[Future[None]]
) -> None:
    for future in earlier:
        future.result()  # the kernel reports a lost write once only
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
            outcomes += check_wave(pool, next(own), next(other) if other else None, each.checks)
    return outcomes
