"""Running jobs and rounds as Ray tasks. Ray schedules and retries; the engine is the one that a single machine uses."""

import math
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from qconvert.backends.select import Device, checked_name
from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.io.origin import Origin
from qconvert.io.stored_digests import same_but_for_digests
from qconvert.output.staging import part_path
from qconvert.plan.schedule import Job
from qconvert.plan.verification import CheckBatch
from qconvert.runtime.local_jobs import Advance
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.ray import node
from qconvert.runtime.ray.node import Expected, Order
from qconvert.runtime.receipts import save_receipt

T = TypeVar("T")
R = TypeVar("R")

RETRIES = 3
THREADS_PER_GPU = 8
CPU_THREADS = 4  # of a task: a process for every core would multiply memory, scratch and connections
ROUNDS = 16  # of a task, at the most: about a shard's worth
GPU_TASK_FACTOR = 8  # a GPU's task starts a process and CUDA, so it takes up to this many times the work
POLL_SECONDS, CANCEL_SECONDS, SURVEY_SECONDS = 0.2, 10, 120
VACANT_SECONDS = 600  # time for an autoscaler to replace the last node; Ray itself would wait for ever


class Tally:
    """An actor that holds the bytes done by each task. A retried task counts from nothing, so it keeps the most."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def note(self, task: int, count: int) -> None:
        self.counts[task] = max(count, self.counts.get(task, 0))

    def read(self) -> dict[int, int]:
        return self.counts


@contextmanager
def connect(address: str | None, device: str, threads: int | None) -> Generator["Cluster | None"]:
    """With no address there is no cluster, and Ray is not imported."""
    if address is None:
        yield None
        return
    from qconvert.runtime.ray.session import ray_session

    name = checked_name(device, threads)
    if name.startswith("cuda:"):
        raise InputError(f"--device {name} names GPUs of one machine. With --ray use --device cuda: Ray assigns them.")
    # `auto` must not take a GPU that Ray has not assigned.
    name = "cpu" if name == "auto" else name
    with ray_session(address) as ray:
        if not (nodes := _able_nodes(ray, name, 1)):
            lack = "a CPU and a GPU. Add one, or use --device cpu" if name == "cuda" else "a CPU. Add one"
            raise ResourceError(f"--ray {address}: no node has {lack}.")
        # A task asks for no more than the smallest node can give, so that every node takes part.
        room = min(each["Resources"]["CPU"] / (each["Resources"]["GPU"] if name == "cuda" else 1) for each in nodes)
        wanted = threads or (THREADS_PER_GPU if name == "cuda" else CPU_THREADS)
        cpus = max(1, min(wanted, int(room)))
        reason = f"Ray tasks on {len(nodes)} node{'s' * (len(nodes) > 1)}"
        yield Cluster(ray, nodes, Device(name, reason, threads or max(cpus, 2 * (name == "cuda"))), cpus)


def _able_nodes(ray: Any, device: str, cpus: int) -> list[dict[str, Any]]:
    needs = {"CPU": cpus, "GPU": int(device == "cuda")}.items()
    return [each for each in ray.nodes() if each["Alive"] and all(each["Resources"].get(k, 0) >= n for k, n in needs)]


@dataclass(frozen=True)
class Cluster:
    ray: Any
    nodes: Sequence[dict[str, Any]]
    device: Device  # of each task
    cpus: int

    def run_jobs(
        self, jobs: Sequence[tuple[Job, str]], origin: Origin, folder: Path, advance: Advance | None
    ) -> list[list[Measurement]]:
        marker = folder / f"{uuid.uuid4().hex}.marker"
        marker.touch()
        files = {extent.file for job, _ in jobs for wave in job.batches for extent in wave.extents}
        expected = Expected(version("qconvert"), node.local_files(origin, files), marker)
        runs = self._runs(jobs, 1)
        sizes = [sum(batch.size for job, _ in run for batch in job.batches) for run in runs]

        def arrived(number: int, results: list[list[Measurement]]) -> None:
            # A receipt holds its shard's time, which two machines may see differently. Later runs read it here.
            for (job, fingerprint), outcomes in zip(runs[number], results, strict=True):
                with part_path(folder, job.shard.file).open("rb") as part:
                    head = job.shard.head
                    if not same_but_for_digests(part.read(len(head)), head) or part.seek(0, 2) != job.shard.size:
                        raise ResourceError(f"{part.name} is not here as its node wrote it. Check the shared storage.")
                save_receipt(folder, job, fingerprint, outcomes)

        return self._map(node.convert, (origin, folder), runs, sizes, expected, advance, arrived)

    def run_rounds(
        self, rounds: Sequence[CheckBatch], candidate: Origin, reference: Origin | None, advance: Advance | None
    ) -> list[Measurement]:
        runs = self._runs(rounds, ROUNDS)
        files = node.local_files(candidate, {extent.file for each in rounds for extent in each.candidate_extents})
        files |= node.local_files(reference, {extent.file for each in rounds for extent in each.reference_extents})
        sizes = [sum(batch.size for batch in run) for run in runs]
        expected = Expected(version("qconvert"), files, None)
        return self._map(node.check, (candidate, reference), runs, sizes, expected, advance, lambda *_: None)

    def _runs(self, items: Sequence[T], most: int) -> list[Sequence[T]]:
        """One for each task: of `most` items, or fewer if that would leave part of the cluster idle."""
        slots = sum(int(each["Resources"]["CPU"]) // self.cpus for each in self.nodes)
        if self.device.name == "cuda":
            slots, most = sum(int(each["Resources"]["GPU"]) for each in self.nodes), most * GPU_TASK_FACTOR
        length = max(1, min(most, math.ceil(len(items) / slots)))
        return [items[first : first + length] for first in range(0, len(items), length)]

    def _survey(self, expected: Expected) -> None:
        """Have every node look for the files, and report all that cannot see them."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, look, problems = self.ray, self.ray.remote(node.look), []
        looks = [
            look.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(each["NodeID"], False)).remote(
                expected
            )
            for each in self.nodes
        ]
        ray.wait(looks, num_returns=len(looks), timeout=SURVEY_SECONDS)
        for each, answer in zip(self.nodes, looks, strict=True):
            try:
                problem = ray.get(answer, timeout=0)
            except ray.exceptions.GetTimeoutError:
                ray.cancel(answer, force=True)
                problem = f"did not answer in {SURVEY_SECONDS} s. Check its mounts"
            except ray.exceptions.RayError as error:
                problem = f"cannot run qconvert ({_last_line(error)}). Install it on every node"
            if problem:
                problems.append(f"The Ray node {each['NodeManagerAddress']} ({each['NodeID'][:8]}) {problem}.")
        if problems:
            raise ResourceError(" ".join(problems[:3]) + f" So do {len(problems) - 3} more." * (len(problems) > 3))

    def _map(
        self,
        function: Callable[..., list[R]],
        shared: tuple[Any, ...],
        items: Sequence[T],
        sizes: Sequence[int],
        expected: Expected,
        advance: Advance | None,
        arrived: Callable[[int, list[R]], None],
    ) -> list[R]:
        ray, gpus = self.ray, int(self.device.name == "cuda")
        task = ray.remote(
            num_cpus=self.cpus,
            num_gpus=gpus,
            max_calls=gpus,  # Ray assigns a card by CUDA_VISIBLE_DEVICES, which CUDA reads once in a process
            max_retries=RETRIES,
            retry_exceptions=[ResourceError, OSError],
            scheduling_strategy="SPREAD",
        )(function)
        tally = ray.remote(num_cpus=0)(Tally).remote() if advance else None
        running: dict[Any, int] = {}
        results: dict[int, list[R]] = {}
        counts, shown, reading = [0] * len(items), 0, None
        try:
            self._survey(expected)
            common = [ray.put(value) for value in (Order(expected, self.device, tally), *shared)]
            for number, item in enumerate(items):
                running[task.remote(number, item, *common)] = number
            seen = time.monotonic()
            while running:
                seen = self._check_nodes(seen)
                for finished in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
                    number = running.pop(finished)
                    results[number], counts[number] = self._result(finished), sizes[number]
                    arrived(number, results[number])
                if advance and tally:
                    reading = self._read_tally(tally, reading, counts)
                    if (done := sum(map(min, counts, sizes))) > shown:
                        advance(done - shown)
                        shown = done
        finally:
            self._cancel(list(running))
            if tally:
                ray.kill(tally)
        return [result for number in range(len(items)) for result in results[number]]

    def _check_nodes(self, seen: float) -> float:
        """When a node that can run a task was last seen. Ray is asked only once that is some time ago."""
        now = time.monotonic()
        if now - seen < VACANT_SECONDS / 60:
            return seen
        if _able_nodes(self.ray, self.device.name, self.cpus):
            return now
        if now - seen >= VACANT_SECONDS:
            raise ResourceError(
                f"Ray has had no node to run tasks on for {VACANT_SECONDS} s. Add one, and run the same command again."
            )
        return seen

    def _read_tally(self, tally: Any, reading: Any, counts: list[int]) -> Any:
        """Never waits. If the tally's node is lost, progress goes on by whole tasks."""
        if reading is not None:
            if not self.ray.wait([reading], timeout=0)[0]:
                return reading
            with suppress(self.ray.exceptions.RayError):
                for number, count in self.ray.get(reading).items():
                    counts[number] = max(counts[number], count)
        return tally.read.remote()

    def _result(self, finished: Any) -> list[Any]:
        try:
            outcomes: list[Any] = self.ray.get(finished)
        except self.ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, QconvertError | OSError):
                raise error.cause from None
            raise
        except self.ray.exceptions.RayError as error:
            raise ResourceError(
                f"Ray gave up on a task ({_last_line(error)}). Run the same command again: finished shards are kept."
            ) from error
        return outcomes

    def _cancel(self, running: list[Any]) -> None:
        """Wait for their end, since the caller goes on to clear the folder that they write in."""
        for each in reversed(running):  # those still queued first, or they would start as the others stop
            self.ray.cancel(each, force=True)
        if running:
            self.ray.wait(running, num_returns=len(running), timeout=CANCEL_SECONDS)


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")
