"""The rows and the summary of a conversion's record, as far as its plans and its method give them."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median

from qconvert.io.json_documents import Json
from qconvert.layouts.stamp import read_stamp
from qconvert.methods.method import MethodSummary
from qconvert.plan.conversion import Conversion
from qconvert.plan.operations import InScheme, Operation
from qconvert.plan.planned_output import Plan
from qconvert.report.coverage import Amount, amount_of, coverage
from qconvert.report.joined_parts import joined_layout, prefixes
from qconvert.report.layer_formats import format_of, formats, is_mixed, kv_cache_of
from qconvert.report.record import planned_rows, totals
from qconvert.weights.weight import weights_in


def conversion_rows(conversion: Conversion) -> list[Json]:
    """Returns a row for each weight of the output, in the order of the jobs, with no statistics yet."""
    rows: list[Json] = []
    for prefix, plan in zip(prefixes(conversion.source), conversion.plans, strict=True):
        rows += planned_rows(plan, prefix)
    return rows


def conversion_summary(conversion: Conversion, rows: list[Json], measured: Json) -> Json:
    """Returns the record's summary. `measured` holds its entries on errors and on runs, if the conversion got there."""
    plans = conversion.plans
    layout = joined_layout(plan.layout for plan in plans)
    summary = totals(rows, layout, sum(plan.size for plan in plans), len(conversion.shards))
    summary |= coverage(chain.from_iterable(map(_amounts, plans)))
    summary["source_bytes"] = sum(plan.source.size for plan in plans)
    summary |= measured
    if conversion.transform:
        summary["transform"] = conversion.transform
    if is_mixed(summary):
        summary["formats"] = _layer_formats(conversion)
    for plan in plans:
        if kv_cache := kv_cache_of(plan.config):
            summary["kv_cache"] = kv_cache
    if source_schemes := _source_schemes(plans):
        summary["source_schemes"] = source_schemes
    return summary


def add_output_errors(rows: Sequence[Json], method: MethodSummary) -> Json:
    """Gives each calibrated row the relative errors of its layer's outputs, and returns the summary's `method`."""
    for row in rows:
        if row["name"] in method.errors:
            output_squares, error_squares, rtn_error_squares = method.errors[row["name"]]
            row["output_error"] = _relative(error_squares, output_squares)
            row["rtn_output_error"] = _relative(rtn_error_squares, output_squares)
    measured_rows = [row for row in rows if row.get("output_error") is not None]
    entry: Json = {"name": method.name, **method.counts}
    for key in ("output_error", "rtn_output_error"):
        entry[key] = median(row[key] for row in measured_rows) if measured_rows else None
    return entry


def _relative(error_squares: float, output_squares: float) -> float | None:
    return math.sqrt(error_squares / output_squares) if output_squares else None


def _amounts(plan: Plan) -> Iterator[Amount]:
    """Yields what each weight adds to the summary's account of what is quantized."""

    def amount(operation: Operation) -> Amount:
        role = plan.model.role(weights_in(operation.source)[0].name)
        return amount_of(operation.target, role, isinstance(operation, InScheme), operation.reason)

    for shard in plan.shards:
        yield from shard.contents.each(amount)


def _layer_formats(conversion: Conversion) -> list[Json]:
    """Returns which layers are in which format, for an output that has several."""
    named_formats = []
    for shard in conversion.shards:
        shard_formats = shard.contents.each(lambda operation: format_of(operation.target))
        named_formats.append(zip(shard.contents.names, shard_formats, strict=True))
    return formats(chain.from_iterable(named_formats))


def _source_schemes(plans: Sequence[Plan]) -> list[str]:
    """Returns the names of the schemes that the source's weights are in, or have been through."""
    names: set[str] = set()
    for plan in plans:
        for operation in plan.kinds:
            names.update(weight.scheme_name for weight in weights_in(operation.source) if weight.scheme)
        for shard in plan.source.shards:
            names.update(read_stamp(shard.metadata, shard.file).been_through)
    return sorted(names)
