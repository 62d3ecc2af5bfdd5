"""Running jobs and rounds of checks on this machine."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from qconvert.backends.select import Device
from qconvert.io.origin import Origin
from qconvert.io.store import Store
from qconvert.output.shard_file import ShardFile, Syncer
from qconvert.output.staging import part_path
from qconvert.plan.schedule import Job
from qconvert.plan.verification import Check, CheckBatch
from qconvert.runtime.convert_batch import convert_batch, read_back
from qconvert.runtime.measure.adapter_change import check_updates
from qconvert.runtime.measure.channels import check_channels
from qconvert.runtime.measure.errors_against_source import Measurement, check_batch
from qconvert.runtime.measure.source_signs import note_signs
from qconvert.runtime.pool import Pool
from qconvert.runtime.receipts import save_receipt
from qconvert.runtime.tile_digests import check_digests

Advance = Callable[[int], None]


def run_jobs(
    jobs: Sequence[tuple[Job, str]],
    origin: Origin,
    folder: Path,
    device: Device,
    advance: Advance | None = None,
    scratch: Path | None = None,
) -> list[list[Measurement]]:
    """Convert and check each job, given with its fingerprint, leaving its shard and its receipt in `folder`."""
    with Pool(device, advance) as pool, Syncer(device.threads) as syncer:

        def in_turn(some: Sequence[tuple[Job, str]]) -> list[list[Measurement]]:
            batches = [batch.extents for job, _ in some for batch in job.batches]
            with closing(origin.stream(batches, scratch or folder)) as sources:
                return [_run_job(pool, syncer, sources, folder, *each) for each in some]

        # Local shards are made side by side. A download is one stream, which fetches ahead from shard to shard.
        results = pool.map(lambda _, each: in_turn([each])[0], jobs) if origin.is_local else in_turn(jobs)
    syncer.check()
    return results


def _run_job(
    pool: Pool, syncer: Syncer, sources: Iterator[Store], folder: Path, job: Job, fingerprint: str
) -> list[Measurement]:
    measurements, digests = list[Measurement](), dict[str, int]()
    with closing(
        ShardFile(part_path(folder, job.shard.file), job.shard.file, job.shard.head, job.shard.size, syncer)
    ) as output:
        for batch in job.batches:
            syncer.check()
            source = next(sources)
            checks = list(map(batch.check_of, operations := list(batch.operations)))
            made = convert_batch(pool, source, output, operations, checks)
            known, stored = read_back(pool, output, operations, checks, made)
            # These read back just as they were made, with no rounding but to their dtype.
            exact = {op.target.name for op in operations if op.target.name in known and not op.roundings}
            results = _measure_weights(pool, (output, source), checks, known, exact)
            check_digests(pool, source, batch.extents, (op.source for op in operations), results, is_source=True)
            note_signs((output, source), checks, results)
            measurements += results
            digests |= stored
            output.release(op.target.data.tensor.name for op in operations)
        output.seal(digests, partial(save_receipt, folder, job, fingerprint, measurements))
    return measurements


def run_checks(
    batches: Sequence[CheckBatch],
    candidate: Origin,
    reference: Origin | None,
    device: Device,
    advance: Advance | None = None,
) -> list[Measurement]:
    measurements = []
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(device, advance))
        own = stack.enter_context(closing(candidate.stream([each.candidate_extents for each in batches], None)))
        other = None
        if reference:
            other = stack.enter_context(closing(reference.stream([each.reference_extents for each in batches], None)))
        for each in batches:
            measurements += run_batch(pool, (next(own), next(other)) if other else (next(own),), each)
    return measurements


def run_batch(pool: Pool, stores: Sequence[Store], batch: CheckBatch) -> list[Measurement]:
    """`stores` hold the candidate, and any reference."""
    results = _measure_weights(pool, stores, batch.checks)
    for side, store in enumerate(stores):
        extents = batch.reference_extents if side else batch.candidate_extents
        views = (check.reference if side else check.candidate for check in batch.checks)
        check_digests(pool, store, extents, views, results, is_source=bool(side))
    note_signs(stores, batch.checks, results)
    return results


def _measure_weights(
    pool: Pool,
    stores: Sequence[Store],
    checks: Sequence[Check],
    known: Mapping[str, Measurement] | None = None,
    exact: Collection[str] = (),
) -> list[Measurement]:
    """Returns a measurement of each weight. A conversion and `verify` both take these steps, and no others.

    A conversion gives the measurements that it took as it wrote (`known`), and the names of the weights that it has
    proven to be the source's values in another dtype (`exact`). For those, the source is not read again.
    """
    results = check_batch(pool, stores, checks, known)
    check_channels(pool, stores, checks, results)
    check_updates(pool, stores, checks, results, exact)
    return results
