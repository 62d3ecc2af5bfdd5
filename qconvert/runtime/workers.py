"""Where a run's work is done: on this machine's threads or on a Ray cluster. And what is left to do after a kill."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from qconvert.backends.select import Device, choose, workload
from qconvert.checkpoint.contents import Checkpoint
from qconvert.io.json_documents import Json
from qconvert.io.origin import Origin, unchanging
from qconvert.output.staging import Stage, part_path
from qconvert.plan.operations import Quantize
from qconvert.plan.schedule import Batch, Job
from qconvert.plan.verification import CheckBatch
from qconvert.runtime.local_jobs import Advance, run_checks, run_jobs
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.receipts import fingerprint, load_receipt

if TYPE_CHECKING:
    from qconvert.runtime.ray.cluster import Cluster

BOOKKEEPING_BYTES = 1500  # for each weight: its receipt, its row in the report and its lines in the index


@contextmanager
def workers_for(
    ray: str | None, device: str, threads: int | None, batches: Sequence[Batch | CheckBatch]
) -> Generator["Workers"]:
    size = _size(batches)
    if ray is None:
        operations = (op for batch in batches if isinstance(batch, Batch) for op in batch.operations.kinds)
        encodings = {op.rounder.encoding for op in operations if isinstance(op, Quantize)}
        search = any(encoding.candidates for encoding in encodings)
        load = workload(size, sum(batch.count for batch in batches), search)
        yield Workers(choose(device, threads, load, encodings), size)
    else:
        from qconvert.runtime.ray.cluster import connect

        with connect(ray, device, threads) as cluster:
            assert cluster
            yield Workers(cluster.device, size, cluster)


@dataclass(frozen=True)
class Workers:
    device: Device
    size: int  # of all the work, as progress counts it
    cluster: "Cluster | None" = None

    @property
    def description(self) -> Json:
        return {"device": self.device.name, "device_reason": self.device.reason, "threads": self.device.threads}

    def check(
        self, batches: Sequence[CheckBatch], candidate: Origin, reference: Origin | None, advance: Advance | None
    ) -> list[Measurement]:
        runner = self.cluster.run_rounds if self.cluster else partial(run_checks, device=self.device)
        with unchanging(candidate, reference):
            return runner(batches, candidate, reference, advance=advance)

    def convert(
        self,
        jobs: Sequence[Job],
        source: Checkpoint,
        stage: Stage,
        copies: Collection[str],
        start: Callable[[int], Advance | None],
    ) -> tuple[Iterator[Measurement], int]:
        """Makes each shard that is not staged already. Returns a measurement for each weight, and how many shards were.

        `copies` will need room too. `start` is told how much is done, and gives what counts the rest.
        """
        origin, marks = source.origin, {job.shard.file: fingerprint(job, source.origin) for job in jobs}
        receipts = ((job.shard.file, load_receipt(stage.parts, job, marks[job.shard.file])) for job in jobs)
        done = {file: deque(receipt) for file, receipt in receipts if receipt is not None}
        pending = [job for job in jobs if job.shard.file not in done]
        batches = [batch for job in pending for batch in job.batches]
        room = sum(job.shard.size for job in pending) + sum(origin.files[file] for file in copies)
        room += 0 if self.cluster else origin.scratch_size([batch.extents for batch in batches])
        room += BOOKKEEPING_BYTES * sum(batch.count for job in jobs for batch in job.batches)
        stage.reserve({part_path(stage.parts, file).stem for file in done}, room)
        advance = start(self.size - _size(batches) if done else 0)
        if pending:
            runner = self.cluster.run_jobs if self.cluster else partial(run_jobs, device=self.device)
            with unchanging(origin):
                fresh = runner([(job, marks[job.shard.file]) for job in pending], origin, stage.parts, advance=advance)
            done |= zip((job.shard.file for job in pending), map(deque, fresh), strict=True)
        # Each is let go as it is taken, so that they and the report's rows are never in memory in full together.
        queues = [done[job.shard.file] for job in jobs]
        return (queue.popleft() for queue in queues for _ in range(len(queue))), len(jobs) - len(pending)


def _size(batches: Sequence[Batch | CheckBatch]) -> int:
    return sum(batch.size for batch in batches)
