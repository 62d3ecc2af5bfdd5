"""Running jobs and checks as Ray tasks. Ray schedules and retries, and each task runs what a single machine would."""

import math
import os
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from qconvert.backends.select import Device, checked_name
from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.io.origin import Origin
from qconvert.io.store import Extent
from qconvert.io.stored_digests import same_but_for_digests
from qconvert.output.staging import part_path
from qconvert.plan.schedule import Job
from qconvert.plan.verification import CheckBatch
from qconvert.runtime.local_jobs import batches_of, total_size
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.packed_measurements import PackedMeasurements
from qconvert.runtime.pool import Advance
from qconvert.runtime.ray import node
from qconvert.runtime.ray.node import Expected, TaskSettings
from qconvert.runtime.ray.session import ray_session
from qconvert.runtime.ray.task_progress import ProgressActor, TaskProgress
from qconvert.runtime.receipts import save_receipt

T = TypeVar("T")
R = TypeVar("R")
NodeInfo = dict[str, Any]  # an entry of `ray.nodes()`

RETRIES = 3
THREADS_PER_GPU = 8
LEAST_THREADS_PER_GPU = 2
CPU_THREADS = 4  # of a task: a process for every core would multiply memory, scratch and connections
CHECK_BATCHES_PER_TASK = 16  # at the most: about a shard's worth
GPU_TASK_FACTOR = 8  # a GPU's task starts a process and CUDA, so it takes up to this many times the work
POLL_SECONDS = 0.2
CANCEL_SECONDS = 10
SURVEY_SECONDS = 120
VACANT_SECONDS = 600  # time for an autoscaler to replace the last node; Ray itself would wait for ever
VACANCY_CHECKS = 60  # Ray is not asked for its nodes until this fraction of that time has passed
MOST_PROBLEMS_NAMED = 3


@contextmanager
def connect(address: str, device: str, threads: int | None) -> Generator["Cluster"]:
    """Joins the cluster at an address, or starts one for `local`, and settles what each task will ask of a node."""
    device_name = checked_name(device, threads)
    if device_name.startswith("cuda:"):
        raise InputError(
            f"--device {device_name} names GPUs of one machine. With --ray use --device cuda: Ray assigns them."
        )
    if device_name == "auto":  # which must not take a GPU that Ray has not assigned
        device_name = "cpu"
    uses_gpu = device_name == "cuda"
    with ray_session(address) as ray:
        nodes = _able_nodes(ray, cpus=1, gpus=int(uses_gpu))
        if not nodes:
            lack = "a CPU and a GPU. Add one, or use --device cpu" if uses_gpu else "a CPU. Add one"
            raise ResourceError(f"--ray {address}: no node has {lack}.")
        cpus = _cpus_per_task(nodes, threads, uses_gpu)
        if not threads:
            threads = max(cpus, LEAST_THREADS_PER_GPU) if uses_gpu else cpus
        noun = "nodes" if len(nodes) > 1 else "node"
        yield Cluster(ray, nodes, Device(device_name, f"Ray tasks on {len(nodes)} {noun}", threads), cpus)


def _able_nodes(ray: Any, cpus: int, gpus: int) -> list[NodeInfo]:
    """Returns the live nodes that have what one task needs."""
    able = []
    for info in ray.nodes():
        if info["Alive"] and info["Resources"].get("CPU", 0) >= cpus and info["Resources"].get("GPU", 0) >= gpus:
            able.append(info)
    return able


def _cpus_per_task(nodes: Sequence[NodeInfo], threads: int | None, uses_gpu: bool) -> int:
    """A task asks for no more than the smallest node can give it, so that every node takes part."""
    if uses_gpu:
        wanted = threads or THREADS_PER_GPU
        available = min(info["Resources"]["CPU"] / info["Resources"]["GPU"] for info in nodes)
    else:
        wanted = threads or CPU_THREADS
        available = min(info["Resources"]["CPU"] for info in nodes)
    return max(1, min(wanted, int(available)))


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster that has been joined."""

    ray: Any  # the module, which is imported only when it is used
    nodes: Sequence[NodeInfo]  # those that could run a task at the start
    device: Device  # of each task
    cpus: int  # that each task reserves

    @property
    def gpus(self) -> int:
        """The number of GPUs that each task reserves."""
        return int(self.device.name == "cuda")

    def run_jobs(
        self, jobs: Sequence[tuple[Job, str]], origin: Origin, folder: Path, advance: Advance | None
    ) -> list[PackedMeasurements]:
        """Does what `local_jobs.run_jobs` does, on the nodes. They must all see `folder`, and any local source."""
        marker = folder / f"{uuid.uuid4().hex}.marker"
        marker.touch()
        all_batches = batches_of(job for job, _ in jobs)
        files = node.local_files(origin, _files_of(batch.extents for batch in all_batches))
        expected = Expected(version("qconvert"), files, marker)
        tasks = self._divide(jobs, most_per_task=1)
        sizes = [total_size(batches_of(job for job, _ in task)) for task in tasks]

        def take_shards(task_number: int, results: list[PackedMeasurements]) -> None:
            for (job, fingerprint), measurements in zip(tasks[task_number], results, strict=True):
                _check_shard_arrived(folder, job)
                # A receipt holds its shard's time, which two machines may see differently. Later runs read it here.
                save_receipt(folder, job, fingerprint, measurements)

        return self._run_tasks(node.convert, (origin, folder), tasks, sizes, expected, advance, take_shards)

    def run_checks(
        self, batches: Sequence[CheckBatch], candidate: Origin, reference: Origin | None, advance: Advance | None
    ) -> list[Measurement]:
        """Does what `local_jobs.run_checks` does, on the nodes."""
        files = node.local_files(candidate, _files_of(batch.candidate_extents for batch in batches))
        files |= node.local_files(reference, _files_of(batch.reference_extents for batch in batches))
        expected = Expected(version("qconvert"), files, marker=None)
        tasks = self._divide(batches, CHECK_BATCHES_PER_TASK)
        sizes = [total_size(task) for task in tasks]
        return self._run_tasks(node.check, (candidate, reference), tasks, sizes, expected, advance)

    def _divide(self, items: Sequence[T], most_per_task: int) -> list[Sequence[T]]:
        """Gives each task `most_per_task` items, or fewer if that would leave part of the cluster idle."""
        if self.gpus:
            tasks_at_once = sum(int(info["Resources"]["GPU"]) for info in self.nodes)
            most_per_task *= GPU_TASK_FACTOR
        else:
            tasks_at_once = sum(int(info["Resources"]["CPU"]) // self.cpus for info in self.nodes)
        length = max(1, min(most_per_task, math.ceil(len(items) / tasks_at_once)))
        return [items[first : first + length] for first in range(0, len(items), length)]

    def _run_tasks(
        self,
        function: Callable[..., list[R]],
        shared: tuple[Any, ...],
        tasks: Sequence[T],
        sizes: Sequence[int],
        expected: Expected,
        advance: Advance | None,
        on_result: Callable[[int, list[R]], None] | None = None,
    ) -> list[R]:
        """Calls `function(number, task, settings, *shared)` on a node for each task, and joins the results in order.

        `sizes` are the tasks' bytes, for progress. `on_result` is given each task's number and result as that arrives.
        """
        remote_function = self._as_remote(function)
        progress = None
        if advance:
            progress = TaskProgress(self.ray, self.ray.remote(num_cpus=0)(ProgressActor).remote(), sizes, advance)
        running: dict[Any, int] = {}  # the number of each unfinished task, by its future
        results: dict[int, list[R]] = {}
        try:
            self._survey_nodes(expected)
            settings = TaskSettings(expected, self.device, progress.actor if progress else None)
            arguments = [self.ray.put(value) for value in (settings, *shared)]
            for number, task in enumerate(tasks):
                running[remote_function.remote(number, task, *arguments)] = number
            node_last_seen = time.monotonic()
            while running:
                node_last_seen = self._check_for_nodes(node_last_seen)
                finished, _ = self.ray.wait(list(running), timeout=POLL_SECONDS)
                for future in finished:
                    number = running.pop(future)
                    results[number] = self._result_of(future)
                    if on_result:
                        on_result(number, results[number])
                    if progress:
                        progress.finish(number)
                if progress:
                    progress.update()
        finally:
            self._cancel(list(running))
            if progress:
                self.ray.kill(progress.actor)
        return list(chain.from_iterable(results[number] for number in range(len(tasks))))

    def _as_remote(self, function: Callable[..., Any]) -> Any:
        decorator = self.ray.remote(
            num_cpus=self.cpus,
            num_gpus=self.gpus,
            max_calls=self.gpus,  # Ray assigns a card by CUDA_VISIBLE_DEVICES, which CUDA reads once in a process
            max_retries=RETRIES,
            retry_exceptions=[ResourceError, OSError],
            scheduling_strategy="SPREAD",
        )
        return decorator(function)

    def _survey_nodes(self, expected: Expected) -> None:
        """Has every node look for the files, and raises ResourceError for all that cannot take part."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        find_problem = self.ray.remote(node.find_problem)
        answers = []
        for info in self.nodes:
            on_that_node = NodeAffinitySchedulingStrategy(info["NodeID"], soft=False)
            answers.append(find_problem.options(num_cpus=0, scheduling_strategy=on_that_node).remote(expected))
        self.ray.wait(answers, num_returns=len(answers), timeout=SURVEY_SECONDS)
        problems = []
        for info, answer in zip(self.nodes, answers, strict=True):
            if problem := self._problem_in(answer):
                problems.append(f"The Ray node {info['NodeManagerAddress']} ({info['NodeID'][:8]}) {problem}.")
        if len(problems) > MOST_PROBLEMS_NAMED:
            problems[MOST_PROBLEMS_NAMED:] = [f"So do {len(problems) - MOST_PROBLEMS_NAMED} more."]
        if problems:
            raise ResourceError(" ".join(problems))

    def _problem_in(self, answer: Any) -> str | None:
        """Returns what a node answered to the survey, or else why it gave no answer."""
        try:
            problem: str | None = self.ray.get(answer, timeout=0)
        except self.ray.exceptions.GetTimeoutError:
            self.ray.cancel(answer, force=True)
            return f"did not answer in {SURVEY_SECONDS} s. Check its mounts"
        except self.ray.exceptions.RayError as error:
            return f"cannot run qconvert ({_last_line(error)}). Install it on every node"
        return problem

    def _check_for_nodes(self, last_seen: float) -> float:
        """Returns when a node that can run a task was last seen, and raises ResourceError if that was too long ago."""
        now = time.monotonic()
        if now - last_seen < VACANT_SECONDS / VACANCY_CHECKS:
            return last_seen
        if _able_nodes(self.ray, self.cpus, self.gpus):
            return now
        if now - last_seen >= VACANT_SECONDS:
            raise ResourceError(
                f"Ray has had no node to run tasks on for {VACANT_SECONDS} s. Add one, and run the same command again."
            )
        return last_seen

    def _result_of(self, future: Any) -> list[Any]:
        """Returns a finished task's result. An error of qconvert or of the system is raised as itself."""
        try:
            result: list[Any] = self.ray.get(future)
        except self.ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, QconvertError | OSError):
                raise error.cause from None
            raise
        except self.ray.exceptions.RayError as error:
            raise ResourceError(
                f"Ray gave up on a task ({_last_line(error)}). Run the same command again: finished shards are kept."
            ) from error
        return result

    def _cancel(self, futures: list[Any]) -> None:
        """Cancels tasks and waits for their end, since the caller goes on to clear the folder that they write in."""
        for future in reversed(futures):  # those still queued first, or they would start as the others stop
            self.ray.cancel(future, force=True)
        if futures:
            self.ray.wait(futures, num_returns=len(futures), timeout=CANCEL_SECONDS)


def _files_of(extent_lists: Iterable[Iterable[Extent]]) -> set[str]:
    return {extent.file for extent in chain.from_iterable(extent_lists)}


def _check_shard_arrived(folder: Path, job: Job) -> None:
    """Raises ResourceError unless the driver sees the header and the size of the shard that a node wrote."""
    head = job.shard.head
    with part_path(folder, job.shard.file).open("rb") as part:
        if not same_but_for_digests(part.read(len(head)), head) or part.seek(0, os.SEEK_END) != job.shard.size:
            raise ResourceError(f"{part.name} is not here as its node wrote it. Check the shared storage.")


def _last_line(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[-1].rstrip(".")
