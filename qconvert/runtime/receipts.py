"""Receipts: proof that a staged shard is whole, synced and checked, by which a later run skips it."""

import base64
import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import astuple, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qconvert.backends.base import ErrorSums
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.origin import Origin
from qconvert.output.staging import part_path, receipt_path
from qconvert.plan.schedule import Job
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.packed_measurements import PackedMeasurements, sums_of


def fingerprint(job: Job, origin: Origin) -> str:
    """Returns a hash of everything that the shard's bytes depend on. Gates, device and threads are not among that."""
    digest = hashlib.sha256(job.shard.head)
    digest.update(repr((version("qconvert"), origin.name)).encode())
    for batch in job.batches:
        files = sorted({extent.file for extent in batch.extents})
        file_stamps = [origin.stamp(file) for file in files]
        kinds = [replace(operation, reason="") for operation in batch.operations.kinds]
        kind_of_each = [operation.target.name for operation in batch.operations.like]
        extents = list(map(tuple, batch.extents))
        digest.update(repr((file_stamps, kinds, batch.operations.names, kind_of_each, extents)).encode())
    return digest.hexdigest()


def save_receipt(folder: Path, job: Job, fingerprint: str, measurements: PackedMeasurements) -> None:
    """Writes the receipt of the job's finished shard in `folder`. It appears whole or not at all."""
    part = part_path(folder, job.shard.file)
    receipt = {
        "fingerprint": fingerprint,
        "part": _size_and_time(part),
        "sums": base64.b64encode(measurements.sums).decode(),
        "others": [(place, _to_row(measurement)) for place, measurement in measurements.others.items()],
    }
    draft = part.with_suffix(f".{uuid.uuid4().hex}.draft")  # two machines can share a process id
    draft.write_text(json.dumps(receipt))
    draft.replace(receipt_path(part))


def load_receipt(folder: Path, job: Job, fingerprint: str) -> PackedMeasurements | None:
    """Returns the measurements of the job's staged shard, or None if there is none or something has changed since."""
    part = part_path(folder, job.shard.file)
    try:
        receipt = json.loads(receipt_path(part).read_bytes())
        if receipt["fingerprint"] != fingerprint or receipt["part"] != _size_and_time(part):
            return None
        others = {place: _from_row(row) for place, row in receipt["others"]}
        return PackedMeasurements(bytearray(base64.b64decode(receipt["sums"], validate=True)), others)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _to_row(measurement: Measurement) -> tuple[Any, ...]:
    errors = sums_of(measurement.errors) if measurement.errors else None
    findings = [astuple(finding) for finding in measurement.findings]
    return errors, measurement.identical, findings, measurement.shared_scale, measurement.input_scale, measurement.signs


def _from_row(row: Sequence[Any]) -> Measurement:
    errors, identical, findings, shared_scale, input_scale, signs = row
    return Measurement(
        errors=ErrorSums(*errors) if errors else None,
        identical=identical,
        findings=[Finding(FindingCode(code), *texts) for code, *texts in findings],
        shared_scale=shared_scale,
        input_scale=input_scale,
        signs=signs,
    )
