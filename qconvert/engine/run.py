"""Running jobs and rounds of checks on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from qconvert.backends.select import Device
from qconvert.checkpoint.origin import Origin
from qconvert.checkpoint.store import Store
from qconvert.engine.check import Outcome, check_wave
from qconvert.engine.convert import convert_wave
from qconvert.engine.pool import Pool
from qconvert.engine.receipts import part_path, save_receipt
from qconvert.engine.shard_file import Disk, ShardFile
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
    search = any(job.rule.name == "search" for job, _ in jobs)
    with Pool(device, advance, search) as pool, Disk(device.threads) as disk:

        def in_turn(some: Sequence[tuple[Job, str]]) -> list[list[Outcome]]:
            batches = [wave.extents for job, _ in some for wave in job.waves]
            with closing(origin.stream(batches, scratch or folder)) as sources:
                return [_run_job(pool, disk, sources, folder, *each) for each in some]

        # Local shards are made side by side. A download is one stream, which fetches ahead from shard to shard.
        results = pool.map(lambda _, each: in_turn([each])[0], jobs) if origin.is_local else in_turn(jobs)
    disk.check()
    return results


def _run_job(
    pool: Pool, disk: Disk, sources: Iterator[Store], folder: Path, job: Job, fingerprint: str
) -> list[Outcome]:
    outcomes = []
    with closing(ShardFile(part_path(folder, job.shard.file), job.shard, disk)) as output:
        for wave in job.waves:
            disk.check()
            source = next(sources)
            known = convert_wave(pool, source, output, wave.tasks, job.rule)
            outcomes += check_wave(pool, output, source, wave.checks, known)
            output.release(task.target.data.tensor.name for task in wave.tasks)
        output.seal(partial(save_receipt, folder, job, fingerprint, outcomes))
    return outcomes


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
