"""What runs on a node of a Ray cluster."""

import os
import socket
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qconvert.backends.select import Device, choose
from qconvert.errors import ResourceError
from qconvert.io.origin import Folder, Origin
from qconvert.plan.schedule import Job
from qconvert.plan.verification import CheckBatch
from qconvert.runtime.local_jobs import run_checks, run_jobs
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.packed_measurements import PackedMeasurements
from qconvert.runtime.pool import Advance
from qconvert.runtime.receipts import load_receipt

REPORT_SECONDS = 0.2  # between a task's reports of its progress
_MOUNT_IT = "Mount the same storage at that path on every node"


@dataclass(frozen=True)
class Expected:
    """What the driver sees, and every node must see too."""

    version: str  # of qconvert
    files: Mapping[Path, tuple[int, int]]  # the size and the time of each local file that tasks read
    marker: Path | None  # a new file in the folder that tasks write to


@dataclass(frozen=True)
class TaskSettings:
    """What the driver tells every task of a run."""

    expected: Expected
    device: Device
    progress_actor: Any  # None if progress is not shown


def local_files(origin: Origin | None, files: Iterable[str]) -> dict[Path, tuple[int, int]]:
    """Returns the size and the time of each of these files, by path. A source on the Hub has none."""
    if not isinstance(origin, Folder):
        return {}
    paths = [origin.path / origin.real(file) for file in sorted(files)]
    return {path: _size_and_time(path) for path in paths}


def _size_and_time(path: Path) -> tuple[int, int]:
    """The time is in whole seconds, since mounts of one filesystem differ in how much of it they keep."""
    status = path.stat()
    return status.st_size, int(status.st_mtime)


def find_problem(expected: Expected) -> str | None:
    """Returns what keeps this node from taking part, as words to follow its name, or None if nothing does."""
    installed = version("qconvert")
    if installed != expected.version:
        return f"has qconvert {installed}, not {expected.version}. Install one version on every node"
    if marker := expected.marker:
        if not os.path.exists(marker):
            return f"cannot see the output folder {marker.parent.parent}. {_MOUNT_IT}"
        if not os.access(marker.parent, os.W_OK):
            return f"cannot write to the output folder {marker.parent.parent}. Run Ray as a user who can"
    for path, size_and_time in expected.files.items():
        if not os.access(path, os.R_OK):
            return f"cannot read {path}. {_MOUNT_IT}"
        if _size_and_time(path) != size_and_time:
            return f"has another file at {path}. {_MOUNT_IT}"
    return None


def convert(
    task_number: int, jobs: Sequence[tuple[Job, str]], settings: TaskSettings, origin: Origin, folder: Path
) -> list[PackedMeasurements]:
    """The task that makes some shards, each given as a job and its fingerprint. Returns each job's measurements."""
    device, advance = _begin_task(task_number, settings)
    # An earlier attempt may have sealed shards before it died.
    receipts = [load_receipt(folder, job, fingerprint) for job, fingerprint in jobs]
    pending = [job for job, receipt in zip(jobs, receipts, strict=True) if receipt is None]
    converted = iter(run_jobs(pending, origin, folder, device, advance, scratch=Path(tempfile.gettempdir())))
    return [next(converted) if receipt is None else receipt for receipt in receipts]


def check(
    task_number: int, batches: Sequence[CheckBatch], settings: TaskSettings, candidate: Origin, reference: Origin | None
) -> list[Measurement]:
    """The task that runs some batches of checks. Returns a measurement for each check."""
    device, advance = _begin_task(task_number, settings)
    return run_checks(batches, candidate, reference, device, advance)


def _begin_task(task_number: int, settings: TaskSettings) -> tuple[Device, Advance | None]:
    """Checks that this node can take part, and returns its device and the function that reports progress."""
    if problem := find_problem(settings.expected):  # this node may have joined since the survey
        raise ResourceError(f"The Ray node {socket.gethostname()} {problem}.")
    device = choose(settings.device.name, settings.device.threads, 0)
    if not settings.progress_actor:
        return device, None
    size_done = 0
    next_report = 0.0

    def advance(size: int) -> None:
        nonlocal size_done, next_report
        size_done += size
        if time.monotonic() >= next_report:
            settings.progress_actor.note.remote(task_number, size_done)
            next_report = time.monotonic() + REPORT_SECONDS

    return device, advance
