"""Receipts: proof that a staged shard is whole, synced and checked, by which a later run skips it."""

import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import astuple, fields
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path

from qconvert.backends.base import Errors
from qconvert.checkpoint.origin import Origin
from qconvert.engine.check import Outcome
from qconvert.errors import Finding
from qconvert.plan.plan import Job

_ERROR_FIELDS = attrgetter(*(field.name for field in fields(Errors)))  # `astuple` would copy each, slowly


def fingerprint(job: Job, origin: Origin) -> str:
    """Of everything that the shard's bytes depend on. Gates, device and threads are not among that."""
    digest = hashlib.sha256(job.shard.head + repr((version("qconvert"), origin.name, job.rule)).encode())
    for wave in job.waves:
        stamps = [origin.stamp(file) for file in sorted({extent.file for extent in wave.extents})]
        digest.update(repr((stamps, [task._replace(reason="") for task in wave.tasks], wave.extents)).encode())
    return digest.hexdigest()


def part_path(folder: Path, file: str) -> Path:
    """Until the whole output has passed, a shard has a name that no loader opens."""
    return folder / f"{file.replace('%', '%25').replace('/', '%2F')}.part"  # two subfolders may use one name


def receipt_path(part: Path) -> Path:
    return part.with_suffix(".receipt")


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def save_receipt(folder: Path, job: Job, fingerprint: str, outcomes: Sequence[Outcome]) -> None:
    part = part_path(folder, job.shard.file)
    rows = [
        (
            o.errors and _ERROR_FIELDS(o.errors),
            o.identical,
            [astuple(f) for f in o.findings],
            o.shared_scale,
            o.input_scale,
        )
        for o in outcomes
    ]
    draft = part.with_suffix(f".{uuid.uuid4().hex}.draft")  # two machines can share a process id
    draft.write_text(json.dumps({"fingerprint": fingerprint, "part": _stamp(part), "outcomes": rows}))
    draft.replace(receipt_path(part))


def load_receipt(folder: Path, job: Job, fingerprint: str) -> list[Outcome] | None:
    """None if the shard must be converted: it never was, or something has changed since."""
    part = part_path(folder, job.shard.file)
    try:
        receipt = json.loads(receipt_path(part).read_bytes())
        if receipt["fingerprint"] != fingerprint or receipt["part"] != _stamp(part):
            return None
        return [
            Outcome(errors and Errors(*errors), identical, [Finding(*finding) for finding in findings], *scales)
            for errors, identical, findings, *scales in receipt["outcomes"]
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return None
