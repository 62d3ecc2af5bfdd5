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
from qconvert.runtime.local_jobs import Advance, run_checks, run_jobs
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.receipts import load_receipt

REPORT_SECONDS = 0.2


@dataclass(frozen=True)
class Expected:
    """What the driver sees, and every node must."""

    version: str
    files: Mapping[Path, tuple[int, int]]
    marker: Path | None  # a new file in the folder that tasks write to


@dataclass(frozen=True)
class Order:
    expected: Expected
    device: Device
    tally: Any


def local_files(origin: Origin | None, files: Iterable[str]) -> dict[Path, tuple[int, int]]:
    paths = [origin.path / origin.real(file) for file in sorted(files)] if isinstance(origin, Folder) else []
    return {path: _identity(path) for path in paths}


def _identity(path: Path) -> tuple[int, int]:
    """Whole seconds, since mounts of one filesystem differ in how much of a time they keep."""
    status = path.stat()
    return status.st_size, int(status.st_mtime)


def look(expected: Expected) -> str | None:
    """What keeps this node from taking part."""
    mount = "Mount the same storage at that path on every node"
    if (own := version("qconvert")) != expected.version:
        return f"has qconvert {own}, not {expected.version}. Install one version on every node"
    if marker := expected.marker:
        if not os.path.exists(marker):
            return f"cannot see the output folder {marker.parent.parent}. {mount}"
        if not os.access(marker.parent, os.W_OK):
            return f"cannot write to the output folder {marker.parent.parent}. Run Ray as a user who can"
    for path, identity in expected.files.items():
        if not os.access(path, os.R_OK):
            return f"cannot read {path}. {mount}"
        if _identity(path) != identity:
            return f"has another file at {path}. {mount}"
    return None


def convert(
    number: int, jobs: Sequence[tuple[Job, str]], order: Order, origin: Origin, folder: Path
) -> list[list[Measurement]]:
    device, advance = _begin(number, order)
    # An earlier attempt may have sealed shards before it died.
    done = [load_receipt(folder, *each) for each in jobs]
    pending = [each for each, receipt in zip(jobs, done, strict=True) if receipt is None]
    fresh = iter(run_jobs(pending, origin, folder, device, advance, scratch=Path(tempfile.gettempdir())))
    return [next(fresh) if receipt is None else receipt for receipt in done]


def check(
    number: int, batches: Sequence[CheckBatch], order: Order, candidate: Origin, reference: Origin | None
) -> list[Measurement]:
    return run_checks(batches, candidate, reference, *_begin(number, order))


def _begin(number: int, order: Order) -> tuple[Device, Advance | None]:
    if problem := look(order.expected):  # this node may have joined since the survey
        raise ResourceError(f"The Ray node {socket.gethostname()} {problem}.")
    done, due = 0, 0.0

    def advance(size: int) -> None:
        nonlocal done, due
        done += size
        if time.monotonic() >= due:
            order.tally.note.remote(number, done)
            due = time.monotonic() + REPORT_SECONDS

    return choose(order.device.name, order.device.threads, 0), advance if order.tally else None
