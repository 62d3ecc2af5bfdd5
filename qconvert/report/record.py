"""The record: one JSON-ready dict that every verb returns and every report shows. schema.json describes it."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import chain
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
    from qconvert.plan.planned_output import Plan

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
    """Returns a weight's entry in a record's `tensors`. `scheme` is the one whose rounding a dense weight carries."""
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
    """Returns a row for each of the plan's operations, with its statistics blank. `prefix` stands before each name."""
    rows = []
    for shard in plan.shards:
        # Weights of one kind share a template, which is made once.
        for name, template in zip(shard.contents.names, shard.contents.each(_planned_row), strict=True):
            row = template.copy()
            row["name"] = prefix + name
            row["shape"] = list(row["shape"])
            rows.append(row)
    return rows


class _SharedKeys:
    """The dicts of one class's instances share their keys (PEP 412), and so do their copies. That halves a row."""


def _planned_row(operation: "Operation") -> Json:
    entries = weight_row(operation.target, operation.scheme)
    entries["reason"] = operation.reason
    entries |= dict.fromkeys(STATISTICS)
    row = _SharedKeys()
    for key, value in entries.items():
        setattr(row, key, value)
    return vars(row)


def totals(rows: Iterable[Json], layout: str, size: int, files: int) -> Json:
    """Returns the entries of a summary that add up its tensors' rows. `size` is that of all its files, in bytes."""
    tensors_by_scheme: Counter[str] = Counter()
    quantized_tensors = 0
    all_parameters = 0
    rounded_parameters = 0
    stored_bytes = 0
    # Most rows have the same amounts as many others, so equal ones are counted first.
    for (scheme, is_quantized, parameters, nbytes), count in Counter(map(_AMOUNTS, rows)).items():
        tensors_by_scheme[scheme] += count
        all_parameters += count * parameters
        stored_bytes += count * nbytes
        if scheme != "dense":
            rounded_parameters += count * parameters
        if is_quantized:
            quantized_tensors += count
    return {
        "layout": layout,
        "schemes": {name: count for name, count in tensors_by_scheme.most_common() if name != "dense"},
        "tensors": tensors_by_scheme.total(),
        "quantized_tensors": quantized_tensors,
        "parameters": all_parameters,
        "quantized_share": rounded_parameters / max(all_parameters, 1),
        "files": files,
        "bytes": size,
        "bits_per_weight": 8 * stored_bytes / max(all_parameters, 1),
    }


def identity(checkpoint: Checkpoint) -> Json:
    """Returns what identifies a checkpoint in a record. That has no local folder, since the record may be published."""
    shards = list(chain.from_iterable(part.shards for part in checkpoint.parts))
    digest = hashlib.sha256()
    spell_shape = cache(repr)  # a model has few shapes
    for shard in shards:
        tensors = [f"({name!r}, '{dtype}', {spell_shape(shape)})" for name, dtype, shape in shard.tensors.values()]
        digest.update(f"({shard.file!r}, [{', '.join(tensors)}])".encode())
    return {
        "name": checkpoint.shards[0].file if checkpoint.is_file else checkpoint.origin.name,
        "revision": checkpoint.origin.revision,
        "files": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "tensor_list_sha256": digest.hexdigest(),
    }


def versions() -> Json:
    """Returns the installed versions of qconvert and of the libraries that a result depends on."""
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
    """Assembles a record, with errors first among its findings. `sections` become further top-level entries."""
    ordered = sorted(findings, key=lambda finding: finding.severity)
    return {
        "schema_version": SCHEMA_VERSION,
        "command": command,
        "passed": all(finding.severity != "error" for finding in ordered),
        "summary": summary,
        "findings": [finding.to_json() for finding in ordered],
        "notes": list(notes),
        "loads": [_verdict_entry(verdict) for verdict in verdicts],
        **sections,
        "tensors": rows,
    }


def _verdict_entry(verdict: "Verdict") -> Json:
    """Returns a verdict's entry in `loads`, which lists GPUs only if the verdict depends on them."""
    entry = dict(vars(verdict))
    if not entry["gpus"]:
        del entry["gpus"]
    return entry
