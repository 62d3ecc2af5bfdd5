"""The record: one JSON-ready dict that every verb returns and every report shows. schema.json describes it."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.report import SCHEMA_VERSION
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight

if TYPE_CHECKING:
    from qconvert.engines import Verdict
    from qconvert.plan.operations import Operation
    from qconvert.plan.records import Plan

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
_AMOUNTS = itemgetter("scheme", "quantized", "parameters", "bytes")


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


def planned_rows(plan: "Plan", prefix: str = "") -> list[Json]:
    """One for each of the plan's operations, with its statistics blank. `prefix` stands before each name."""
    rows = []
    for contents in (shard.contents for shard in plan.shards):
        for name, row in zip(contents.names, map(dict.copy, contents.each(_planned_row)), strict=True):
            row["name"], row["shape"] = prefix + name, list(row["shape"])
            rows.append(row)
    return rows


class _Row:
    """The dicts of one class's instances share their keys (PEP 412), and so do their copies. That halves a row."""


def _planned_row(op: "Operation") -> Json:
    row = _Row()
    for key, value in {**weight_row(op.target, op.scheme), "reason": op.reason, **dict.fromkeys(STATISTICS)}.items():
        setattr(row, key, value)
    return vars(row)


def totals(rows: Iterable[Json], layout: str, size: int, files: int) -> Json:
    schemes, parameters = Counter[str](), Counter[bool]()
    quantized = stored = 0
    for (scheme, is_quantized, each, held), count in Counter(map(_AMOUNTS, rows)).items():
        schemes[scheme] += count
        parameters[scheme != "dense"] += count * each
        quantized, stored = quantized + count * is_quantized, stored + count * held
    return {
        "layout": layout,
        "schemes": {name: count for name, count in schemes.most_common() if name != "dense"},
        "tensors": schemes.total(),
        "quantized_tensors": quantized,
        "parameters": parameters.total(),
        "quantized_share": parameters[True] / max(parameters.total(), 1),
        "files": files,
        "bytes": size,
        "bits_per_weight": 8 * stored / max(parameters.total(), 1),
    }


def identity(checkpoint: Checkpoint) -> Json:
    """It names no local folder, since a stored report is published with the model."""
    digest, shards = hashlib.sha256(), [shard for part in checkpoint.parts for shard in part.shards]
    spelled = cache(repr)
    for shard in shards:
        listed = ", ".join(
            [f"({name!r}, '{dtype}', {spelled(shape)})" for name, dtype, shape in shard.tensors.values()]
        )
        digest.update(f"({shard.file!r}, [{listed}])".encode())
    return {
        "name": checkpoint.shards[0].file if checkpoint.is_file else checkpoint.origin.name,
        "revision": checkpoint.origin.revision,
        "files": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "tensor_list_sha256": digest.hexdigest(),
    }


def versions() -> Json:
    from importlib.metadata import version

    return {name: version(name) for name in ("qconvert", "numba", "numpy", "safetensors")}


def make_record(
    command: str,
    summary: Json,
    rows: list[Json],
    findings: Iterable[Finding] = (),
    verdicts: Iterable["Verdict"] = (),
    notes: Iterable[str] = (),
    **sections: object,
) -> Json:
    ordered = sorted(findings, key=lambda finding: finding.severity)
    return {
        "schema_version": SCHEMA_VERSION,
        "command": command,
        "passed": all(finding.severity != "error" for finding in ordered),
        "summary": summary,
        "findings": [finding.to_json() for finding in ordered],
        "notes": list(notes),
        "loads": [
            {key: value for key, value in vars(verdict).items() if value or key != "gpus"} for verdict in verdicts
        ],
        **sections,
        "tensors": rows,
    }
