"""Running a conversion's jobs and a verification's batches on this machine."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from qconvert.backends.select import Device
from qconvert.io.origin import Origin
from qconvert.io.store import Store
from qconvert.output.shard_file import ShardFile, Syncer
from qconvert.output.staging import part_path
from qconvert.plan.schedule import Batch, Job
from qconvert.plan.verification import Check, CheckBatch
from qconvert.runtime.convert_batch import convert_batch, read_back
from qconvert.runtime.measure.adapter_change import check_updates
from qconvert.runtime.measure.channels import check_channels
from qconvert.runtime.measure.errors_against_source import Measurement, check_batch
from qconvert.runtime.measure.packed_measurements import PackedMeasurements
from qconvert.runtime.measure.source_signs import note_signs
from qconvert.runtime.pool import Advance, Pool
from qconvert.runtime.receipts import save_receipt
from qconvert.runtime.tile_digests import DigestedSide, check_digests


def batches_of(jobs: Iterable[Job]) -> list[Batch]:
    """Returns the batches of all the jobs, in order."""
    batches: list[Batch] = []
    for job in jobs:
        batches += job.batches
    return batches


def total_size(batches: Iterable[Batch | CheckBatch]) -> int:
    """Returns the bytes that these batches count for in progress."""
    return sum(batch.size for batch in batches)


def run_jobs(
    jobs: Sequence[tuple[Job, str]],
    origin: Origin,
    folder: Path,
    device: Device,
    advance: Advance | None = None,
    scratch: Path | None = None,
) -> list[PackedMeasurements]:
    """Converts and checks each job, given with its fingerprint, and leaves its shard and its receipt in `folder`.

    Returns the measurements of each job's weights. Downloads wait in `scratch`, or else in `folder`.
    """
    with Pool(device, advance) as pool, Syncer(device.threads) as syncer:

        def run_in_turn(queue: Sequence[tuple[Job, str]]) -> list[PackedMeasurements]:
            extents = [batch.extents for batch in batches_of(job for job, _ in queue)]
            with closing(origin.stream(extents, scratch or folder)) as sources:
                return [_run_job(pool, syncer, sources, folder, job, fingerprint) for job, fingerprint in queue]

        # Local shards are made side by side. A download is one stream, which fetches ahead from shard to shard.
        results = pool.map(lambda _, job: run_in_turn([job])[0], jobs) if origin.is_local else run_in_turn(jobs)
    syncer.check()
    return results


def _run_job(
    pool: Pool, syncer: Syncer, sources: Iterator[Store], folder: Path, job: Job, fingerprint: str
) -> PackedMeasurements:
    """Makes one shard. `sources` gives a store for each of its batches."""
    shard = job.shard
    measurements = PackedMeasurements()
    digests: dict[str, int] = {}
    output = ShardFile(part_path(folder, shard.file), shard.file, shard.head, shard.size, syncer)
    with closing(output):
        for batch in job.batches:
            syncer.check()
            batch_measurements, batch_digests = _convert_and_check(pool, next(sources), output, batch)
            measurements.extend(batch_measurements)
            digests |= batch_digests
        output.seal(digests, partial(save_receipt, folder, job, fingerprint, measurements))
    return measurements


def _convert_and_check(
    pool: Pool, source: Store, output: ShardFile, batch: Batch
) -> tuple[list[Measurement], dict[str, int]]:
    """Writes a batch, and returns a measurement of each of its weights and the digest of each of its tensors."""
    operations = list(batch.operations)
    checks = list(map(batch.check_of, operations))
    written = convert_batch(pool, source, output, operations, checks)
    confirmed, digests = read_back(pool, output, operations, checks, written)
    # These read back just as they were made, with no rounding but to their dtype.
    exact = {op.target.name for op in operations if op.target.name in confirmed and not op.roundings}
    results = _measure_weights(pool, (output, source), checks, confirmed, exact)
    source_views = (operation.source for operation in operations)
    check_digests(pool, DigestedSide(source, batch.extents, source_views, is_source=True), results)
    note_signs((output, source), checks, results)
    output.release(operation.target.data.tensor.name for operation in operations)
    return results, digests


def run_checks(
    batches: Sequence[CheckBatch],
    candidate: Origin,
    reference: Origin | None,
    device: Device,
    advance: Advance | None = None,
) -> list[Measurement]:
    """Returns a measurement for each check of the batches, in order."""
    sides = [(candidate, [batch.candidate_extents for batch in batches])]
    if reference:
        sides.append((reference, [batch.reference_extents for batch in batches]))
    measurements = []
    with Pool(device, advance) as pool, ExitStack() as stack:
        streams = [stack.enter_context(closing(origin.stream(extents, None))) for origin, extents in sides]
        for batch in batches:
            stores = [next(stream) for stream in streams]
            measurements += run_batch(pool, stores, batch)
    return measurements


def run_batch(pool: Pool, stores: Sequence[Store], batch: CheckBatch) -> list[Measurement]:
    """Returns a measurement for each check of one batch. `stores` hold the candidate, and then any reference."""
    results = _measure_weights(pool, stores, batch.checks)
    candidates = (check.candidate for check in batch.checks)
    check_digests(pool, DigestedSide(stores[0], batch.candidate_extents, candidates, is_source=False), results)
    if len(stores) > 1:
        references = (check.reference for check in batch.checks)
        check_digests(pool, DigestedSide(stores[1], batch.reference_extents, references, is_source=True), results)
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
