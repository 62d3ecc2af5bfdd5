"""inspect and devices."""

from collections import Counter
from dataclasses import replace
from typing import Unpack

from qconvert.api.guard import guarded, refuse_unknown
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json, finite
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.lost_config import lost_config
from qconvert.options import ReadOptions, advancing, hints_of
from qconvert.plan.source import StoredModel, open_parts
from qconvert.report import SCHEMA_VERSION
from qconvert.report.joined_parts import joined_layout, named_findings, named_row, prefixes
from qconvert.report.layer_formats import stored_formats
from qconvert.report.record import identity, make_record, totals, weight_row
from qconvert.report.wording import UNRESOLVED
from qconvert.weights.weight import dense, precision_of


def inspect(path: Source = ".", *, stats: bool = False, **options: Unpack[ReadOptions]) -> Json:
    """Describe a checkpoint from its headers. `stats` reads every value, for ranges, zeros and non-finite counts."""
    refuse_unknown("inspect", options, ReadOptions)
    with guarded():
        parts = open_parts(path, options.get("revision"), hints_of(options))
        whole, each = parts[0].checkpoint, [_rows(part) for part in parts]
        if stats:
            _add_stats(parts, each, options)
        rows, findings = list[Json](), list[Finding]()
        for prefix, part, own in zip(prefixes(whole), parts, each, strict=True):
            rows += [named_row(prefix, row) for row in own]
            lost = _lost_config(part)
            faults = [lost] if lost else [replace(fault, severity="warning") for fault in part.reading.faults]
            findings += named_findings(prefix, (*part.checkpoint.findings, *faults))
        resolved, described = (row for row in rows if row["scheme"] != UNRESOLVED), identity(whole)
        layout = joined_layout(UNRESOLVED if _lost_config(part) else part.reading.layout for part in parts)
        summary = totals(resolved, layout, described["bytes"], described["files"])
        precisions = Counter(precision_of(weight) for part in parts for weight in part.reading.weights.quantized)
        summary["precisions"] = [name for name, _ in precisions.most_common()]
        summary |= stored_formats(parts, summary)
        return make_record("inspect", summary, rows, findings, checkpoint=described)


def _lost_config(part: StoredModel) -> Finding | None:
    """One finding in place of one for each tensor, where none of a packed checkpoint can be read."""
    checkpoint, reading = part.checkpoint, part.reading
    if not reading.faults or reading.weights.quantized or quantization_of(checkpoint.config):
        return None
    if any(fault.code == FindingCode.NEEDS_FLAG for fault in reading.faults):
        return None
    return lost_config(checkpoint.label, {name.rpartition(".")[2] for name in checkpoint.tensors})


def _rows(part: StoredModel) -> list[Json]:
    rows, claimed = list[Json](), set[str]()
    for weight in part.reading.weights.values():
        stored = {tensor.name: {"dtype": tensor.dtype, "shape": list(tensor.shape)} for tensor in weight.tensors}
        rows.append(weight_row(weight) | {"parts": stored})
        claimed.update(stored)
    # Parts of weights that cannot be decoded, as in a shard whose scales lie in the next, are still shown.
    rows += [
        weight_row(dense(tensor)) | {"scheme": UNRESOLVED, "parts": {}}
        for name, tensor in part.checkpoint.tensors.items()
        if name not in claimed and part.reading.faults
    ]
    for row in rows:
        row["bits_per_weight"] = 8 * row["bytes"] / max(row["parameters"], 1)
    return rows


def _add_stats(parts: list[StoredModel], each: list[list[Json]], options: ReadOptions) -> None:
    from qconvert.backends.select import choose
    from qconvert.runtime.measure.value_ranges import measure_stats

    size = sum(weight.nbytes for part in parts for weight in part.reading.weights.values())
    device = choose(options.get("device", "auto"), options.get("threads"), 0)
    advance = advancing(options.get("progress"), size)
    for part, rows in zip(parts, each, strict=True):
        measured = measure_stats(part, device, advance)
        for row in rows:
            found = measured.get(row["name"])
            row |= {
                "min": found and finite(found.min),
                "max": found and finite(found.max),
                "zeros": found and found.zeros,
                "non_finite": found and found.non_finite,
            }


def devices() -> Json:
    """Each device, with the matmul dtypes that its architecture advertises and those that a probe confirmed."""
    from qconvert.backends.devices import describe

    return {"schema_version": SCHEMA_VERSION, "command": "devices", "devices": describe()}
