"""Receipts: proof that a staged shard is whole, synced and checked, by which a later run skips it."""

import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

from qconvert.backends.base import ErrorSums
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.origin import Origin
from qconvert.output.staging import part_path, receipt_path
from qconvert.plan.schedule import Job
from qconvert.runtime.measure.errors_against_source import Measurement

_ERROR_FIELDS = attrgetter(*(field.name for field in fields(ErrorSums)))  # `astuple` would copy each, slowly


def fingerprint(job: Job, origin: Origin) -> str:
    """Of everything that the shard's bytes depend on. Gates, device and threads are not among that."""
    digest = hashlib.sha256(job.shard.head + repr((version("qconvert"), origin.name)).encode())
    for batch in job.batches:
        stamps = [origin.stamp(file) for file in sorted({extent.file for extent in batch.extents})]
        kinds = [replace(op, reason="") for op in batch.operations.kinds]
        like = [op.target.name for op in batch.operations.like]
        digest.update(repr((stamps, kinds, batch.operations.names, like, [*map(tuple, batch.extents)])).encode())
    return digest.hexdigest()


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def save_receipt(folder: Path, job: Job, fingerprint: str, measurements: Sequence[Measurement]) -> None:
    part = part_path(folder, job.shard.file)
    rows = [
        (
            o.errors and _ERROR_FIELDS(o.errors),
            o.identical,
            [astuple(f) for f in o.findings],
            o.shared_scale,
            o.input_scale,
            o.signs,
        )
        for o in measurements
    ]
    draft = part.with_suffix(f".{uuid.uuid4().hex}.draft")  # two machines can share a process id
    draft.write_text(json.dumps({"fingerprint": fingerprint, "part": _stamp(part), "measurements": rows}))
    draft.replace(receipt_path(part))


def _measurement(
    errors: Any,
    identical: bool | None,
    findings: Any,
    shared_scale: float | None,
    input_scale: float | None,
    signs: str,
) -> Measurement:
    sums = ErrorSums(*errors) if errors else None
    found = [Finding(FindingCode(code), *texts) for code, *texts in findings]
    return Measurement(sums, identical, found, shared_scale, input_scale, signs=signs)


def load_receipt(folder: Path, job: Job, fingerprint: str) -> list[Measurement] | None:
    """None if the shard must be converted: it never was, or something has changed since."""
    part = part_path(folder, job.shard.file)
    try:
        receipt = json.loads(receipt_path(part).read_bytes())
        if receipt["fingerprint"] != fingerprint or receipt["part"] != _stamp(part):
            return None
        return [_measurement(*row) for row in receipt["measurements"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
