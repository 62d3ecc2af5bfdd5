"""The record: one JSON-ready dict that every verb returns and every report shows. schema.json describes it."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.documents import Json
from qconvert.errors import Finding
from qconvert.layouts.weight import Weight
from qconvert.report import SCHEMA_VERSION
from qconvert.schemes.scheme import Scheme
from qconvert.targets import Verdict

STATISTICS = (
    "relative_error",
    "snr_db",
    "cosine",
    "gain",
    "max_abs_error",
    "block_error",
    "clipped_share",
    "flushed_share",
)


def finite(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None


def weight_row(weight: Weight, scheme: Scheme | None = None) -> Json:
    """`scheme` is the one whose rounding a dense weight carries."""
    scheme = weight.scheme or scheme
    return {
        "name": weight.name,
        "scheme": scheme.name if scheme else "dense",
        "quantized": weight.scheme is not None,
        "shape": list(weight.shape),
        "dtype": weight.data.tensor.dtype,
        "parameters": weight.parameters,
        "bytes": weight.nbytes,
    }


def totals(rows: Sequence[Json], layout: str, size: int, files: int) -> Json:
    parameters, rounded = sum(row["parameters"] for row in rows), [row for row in rows if row["scheme"] != "dense"]
    return {
        "layout": layout,
        "schemes": dict(Counter(row["scheme"] for row in rounded).most_common()),
        "tensors": len(rows),
        "quantized_tensors": sum(row["quantized"] for row in rows),
        "parameters": parameters,
        "quantized_share": sum(row["parameters"] for row in rounded) / max(parameters, 1),
        "files": files,
        "bytes": size,
        "bits_per_weight": 8 * sum(row["bytes"] for row in rows) / max(parameters, 1),
    }


def identity(checkpoint: Checkpoint) -> Json:
    """It names no local folder, since a stored report is published with the model."""
    digest = hashlib.sha256()
    for shard in checkpoint.shards:
        digest.update(repr((shard.file, [tuple(tensor) for tensor in shard.tensors.values()])).encode())
    return {
        "name": checkpoint.shards[0].file if checkpoint.is_file else checkpoint.origin.name,
        "revision": checkpoint.origin.revision,
        "files": len(checkpoint.shards),
        "bytes": checkpoint.size,
        "tensor_list_sha256": digest.hexdigest(),
    }


def make_record(
    command: str,
    summary: Json,
    rows: list[Json],
    findings: Iterable[Finding] = (),
    verdicts: Iterable[Verdict] = (),
    notes: Iterable[str] = (),
    **sections: Json | None,
) -> Json:
    ordered = sorted(findings, key=lambda finding: finding.severity)
    return {
        "schema_version": SCHEMA_VERSION,
        "command": command,
        "passed": all(finding.severity != "error" for finding in ordered),
        "summary": summary,
        "findings": [asdict(finding) for finding in ordered],
        "notes": list(notes),
        "loads": [
            {key: getattr(verdict, key) for key in ("engine", "loads", "reason", "evidence")} for verdict in verdicts
        ],
        **sections,
        "tensors": rows,
    }
