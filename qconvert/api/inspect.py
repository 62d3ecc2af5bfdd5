"""inspect and devices."""

from dataclasses import replace
from typing import Unpack

from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.options import ReadOptions, advancing, hints_of, open_source
from qconvert.checkpoint.documents import Json
from qconvert.checkpoint.locate import Source
from qconvert.layouts.weight import dense
from qconvert.report import SCHEMA_VERSION
from qconvert.report.record import finite, identity, make_record, totals, weight_row


def inspect(path: Source = ".", *, stats: bool = False, **options: Unpack[ReadOptions]) -> Json:
    """Describe a checkpoint from its headers. `stats` reads every value, for ranges, zeros and non-finite counts."""
    refuse_unknown("inspect", options, ReadOptions)
    with guarded():
        opened = open_source(path, options.get("revision"), hints_of(options))
        checkpoint, reading = opened.checkpoint, opened.reading
        rows, claimed = list[Json](), set[str]()
        for weight in reading.weights.values():
            parts = {tensor.name: {"dtype": tensor.dtype, "shape": list(tensor.shape)} for tensor in weight.tensors}
            rows.append(weight_row(weight) | {"parts": parts})
            claimed.update(parts)
        # Parts of weights that cannot be decoded, as in a shard whose scales lie in the next, are still shown.
        rows += [
            weight_row(dense(tensor)) | {"scheme": "unresolved", "parts": {}}
            for name, tensor in checkpoint.tensors.items()
            if name not in claimed and reading.faults
        ]
        for row in rows:
            row["bits_per_weight"] = 8 * row["bytes"] / max(row["parameters"], 1)
        if stats:
            from qconvert.backends.select import choose
            from qconvert.engine.stats import measure_stats

            size = sum(weight.nbytes for weight in reading.weights.values())
            device = choose(options.get("device", "auto"), options.get("threads"), 0)
            measured = measure_stats(opened, device, advancing(options.get("progress"), size))
            for row in rows:
                found = measured.get(row["name"])
                row |= {
                    "min": found and finite(found.min),
                    "max": found and finite(found.max),
                    "zeros": found and found.zeros,
                    "non_finite": found and found.non_finite,
                }
        resolved = (row for row in rows if row["scheme"] != "unresolved")
        summary = totals(resolved, reading.layout, checkpoint.size, len(checkpoint.shards))
        findings = [*checkpoint.findings, *(replace(fault, severity="warning") for fault in reading.faults)]
        return make_record("inspect", summary, rows, findings, checkpoint=identity(checkpoint))


def devices() -> Json:
    """Each device, with the matmul dtypes that its architecture advertises and those that a probe confirmed."""
    from qconvert.backends.devices import describe

    return {"schema_version": SCHEMA_VERSION, "command": "devices", "devices": describe()}
