"""Where a run's work is done, on this machine's threads or on a Ray cluster, and what is left to do after a kill."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from qconvert.backends.select import Device, choose, workload
from qconvert.checkpoint.contents import Checkpoint
from qconvert.io.json_documents import Json
from qconvert.io.origin import Origin, unchanging
from qconvert.output.staging import Stage, part_path
from qconvert.plan.operations import Quantize
from qconvert.plan.schedule import Batch, Job
from qconvert.plan.verification import CheckBatch
from qconvert.runtime.local_jobs import batches_of, run_checks, run_jobs, total_size
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.packed_measurements import PackedMeasurements
from qconvert.runtime.pool import Advance
from qconvert.runtime.receipts import fingerprint, load_receipt

if TYPE_CHECKING:
    from qconvert.runtime.ray.cluster import Cluster

BOOKKEEPING_BYTES = 1500  # for each weight: its receipt, its row in the report and its lines in the index


@contextmanager
def workers_for(
    ray: str | None, device: str, threads: int | None, batches: Sequence[Batch | CheckBatch]
) -> Generator["Workers"]:
    """Gives the workers for these batches: those of the Ray cluster at the address `ray`, or else this machine's."""
    size = total_size(batches)
    if ray is None:
        yield Workers(_local_device(device, threads, batches, size), size)
        return
    from qconvert.runtime.ray.cluster import connect

    with connect(ray, device, threads) as cluster:
        yield Workers(cluster.device, size, cluster)


def _local_device(name: str, threads: int | None, batches: Sequence[Batch | CheckBatch], size: int) -> Device:
    """Chooses the device by how much work there is, and by the encodings that it must have kernels for."""
    encodings = set()
    for batch in batches:
        if isinstance(batch, Batch):
            encodings |= {kind.rounder.encoding for kind in batch.operations.kinds if isinstance(kind, Quantize)}
    searches = any(encoding.candidates for encoding in encodings)
    weight_count = sum(batch.count for batch in batches)
    return choose(name, threads, workload(size, weight_count, searches), encodings)


@dataclass(frozen=True)
class Workers:
    """Runs conversions and checks, on a device of this machine or on a cluster."""

    device: Device
    size: int  # the bytes of all the work, as progress counts them
    cluster: "Cluster | None" = None

    @property
    def description(self) -> Json:
        """The entries of a record's `run` section that say where the work was done."""
        return {"device": self.device.name, "device_reason": self.device.reason, "threads": self.device.threads}

    def check(
        self, batches: Sequence[CheckBatch], candidate: Origin, reference: Origin | None, advance: Advance | None
    ) -> list[Measurement]:
        """Returns a measurement for each check of the batches, in order."""
        with unchanging(candidate, reference):
            if self.cluster:
                return self.cluster.run_checks(batches, candidate, reference, advance)
            return run_checks(batches, candidate, reference, self.device, advance)

    def convert(
        self,
        jobs: Sequence[Job],
        source: Checkpoint,
        stage: Stage,
        copies: Collection[str],
        start: Callable[[int], Advance | None],
    ) -> tuple[Iterator[Measurement], int]:
        """Makes each shard that is not staged already. Returns a measurement for each weight, and how many shards were.

        `copies` are the source's files that will need room too. `start` is told how many bytes of the work were done
        already, and returns the function that counts the rest.
        """
        origin = source.origin
        finished: dict[str, PackedMeasurements] = {}  # by shard
        pending: list[tuple[Job, str]] = []
        for job in jobs:
            job_fingerprint = fingerprint(job, origin)
            receipt = load_receipt(stage.parts, job, job_fingerprint)
            if receipt is None:
                pending.append((job, job_fingerprint))
            else:
                finished[job.shard.file] = receipt
        pending_jobs = [job for job, _ in pending]
        kept_parts = {part_path(stage.parts, file).stem for file in finished}
        stage.reserve(kept_parts, self._room_needed(jobs, pending_jobs, origin, copies))
        size_done = self.size - total_size(batches_of(pending_jobs)) if finished else 0
        advance = start(size_done)
        if pending:
            for job, measurements in zip(pending_jobs, self._run(pending, origin, stage, advance), strict=True):
                finished[job.shard.file] = measurements
        return chain.from_iterable(finished[job.shard.file] for job in jobs), len(jobs) - len(pending)

    def _room_needed(self, jobs: Sequence[Job], pending: Sequence[Job], origin: Origin, copies: Collection[str]) -> int:
        """Returns the bytes of disk that the rest of the conversion will take beside the output."""
        room = sum(job.shard.size for job in pending)
        room += sum(origin.files[file] for file in copies)
        room += BOOKKEEPING_BYTES * sum(batch.count for batch in batches_of(jobs))
        if not self.cluster:  # a node keeps its downloads in its temporary folder
            room += origin.scratch_size([batch.extents for batch in batches_of(pending)])
        return room

    def _run(
        self, jobs: Sequence[tuple[Job, str]], origin: Origin, stage: Stage, advance: Advance | None
    ) -> list[PackedMeasurements]:
        with unchanging(origin):
            if self.cluster:
                return self.cluster.run_jobs(jobs, origin, stage.parts, advance)
            return run_jobs(jobs, origin, stage.parts, self.device, advance)
