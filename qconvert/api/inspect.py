"""inspect and devices: the two verbs that only describe."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from qconvert.api.guard import guarded, refuse_unknown
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json, finite
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.lost_config import lost_config
from qconvert.options import ReadOptions, device_of, hints_of, progress_counter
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
        rows_by_part = [_rows(part) for part in parts]
        if stats:
            _add_stats(parts, rows_by_part, options)

        checkpoint = parts[0].checkpoint
        rows: list[Json] = []
        findings: list[Finding] = []
        for prefix, part, part_rows in zip(prefixes(checkpoint), parts, rows_by_part, strict=True):
            rows += [named_row(prefix, row) for row in part_rows]
            findings += named_findings(prefix, _findings(part))
        description = identity(checkpoint)
        return make_record("inspect", _summary(parts, rows, description), rows, findings, checkpoint=description)


def _summary(parts: Sequence[StoredModel], rows: Sequence[Json], description: Json) -> Json:
    """Returns the totals of the weights that can be decoded, with their layout, precisions and formats."""
    resolved = (row for row in rows if row["scheme"] != UNRESOLVED)
    layout = joined_layout(UNRESOLVED if _lost_config(part) else part.reading.layout for part in parts)
    summary = totals(resolved, layout, description["bytes"], description["files"])
    precisions: Counter[str] = Counter()
    for part in parts:
        precisions.update(map(precision_of, part.reading.weights.quantized))
    summary["precisions"] = [name for name, _ in precisions.most_common()]
    return summary | stored_formats(parts, summary)


def _findings(part: StoredModel) -> list[Finding]:
    """Returns what is wrong with a part. A weight that cannot be decoded is only a warning here."""
    missing_config = _lost_config(part)
    if missing_config:
        return [*part.checkpoint.findings, missing_config]
    warnings = [replace(fault, severity="warning") for fault in part.reading.faults]
    return [*part.checkpoint.findings, *warnings]


def _lost_config(part: StoredModel) -> Finding | None:
    """Returns one finding in place of one for each tensor, if a packed checkpoint has lost the config to read it by."""
    checkpoint = part.checkpoint
    reading = part.reading
    if not reading.faults or reading.weights.quantized or quantization_of(checkpoint.config):
        return None
    if any(fault.code == FindingCode.NEEDS_FLAG for fault in reading.faults):
        return None
    suffixes = {name.rpartition(".")[2] for name in checkpoint.tensors}
    return lost_config(checkpoint.label, suffixes)


def _rows(part: StoredModel) -> list[Json]:
    """Returns a row for each weight, which lists the tensors that store it, and one for each tensor of no weight."""
    rows: list[Json] = []
    claimed: set[str] = set()
    for weight in part.reading.weights.values():
        stored = {tensor.name: {"dtype": tensor.dtype, "shape": list(tensor.shape)} for tensor in weight.tensors}
        rows.append(weight_row(weight) | {"parts": stored})
        claimed.update(stored)

    # Parts of weights that cannot be decoded, as in a shard whose scales lie in the next, are still shown.
    if part.reading.faults:
        for name, tensor in part.checkpoint.tensors.items():
            if name not in claimed:
                rows.append(weight_row(dense(tensor)) | {"scheme": UNRESOLVED, "parts": {}})

    for row in rows:
        row["bits_per_weight"] = 8 * row["bytes"] / max(row["parameters"], 1)
    return rows


def _add_stats(parts: Sequence[StoredModel], rows_by_part: Sequence[list[Json]], options: ReadOptions) -> None:
    """Reads every value, and gives each row its range and its counts. A row that cannot be decoded gets None."""
    from qconvert.backends.select import choose
    from qconvert.runtime.measure.value_ranges import measure_stats

    total_bytes = 0
    for part in parts:
        total_bytes += sum(weight.nbytes for weight in part.reading.weights.values())
    device = choose(device_of(options), options.get("threads"), 0)
    advance = progress_counter(options.get("progress"), total_bytes)
    for part, rows in zip(parts, rows_by_part, strict=True):
        stats_by_name = measure_stats(part, device, advance)
        for row in rows:
            stats = stats_by_name.get(row["name"])
            row["min"] = finite(stats.min) if stats else None
            row["max"] = finite(stats.max) if stats else None
            row["zeros"] = stats.zeros if stats else None
            row["non_finite"] = stats.non_finite if stats else None


def devices() -> Json:
    """Each device, with the matmul dtypes that its architecture advertises and those that a probe confirmed."""
    from qconvert.backends.devices import describe

    return {"schema_version": SCHEMA_VERSION, "command": "devices", "devices": describe()}
