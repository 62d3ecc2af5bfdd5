"""A record's summary as labelled lines, which the terminal, the reports and the model card all show."""

from collections.abc import Iterator

from qconvert.io.json_documents import Json
from qconvert.report import variants
from qconvert.report.accuracy_facts import accuracy_facts
from qconvert.report.wording import UNRESOLVED, Fact, counted, percent, size

MOST_REASONS = 6
_PLAINER_REASONS = {"not a matrix of a linear layer": "norms, biases and the like"}


def summary_facts(record: Json) -> Iterator[Fact]:
    """Yields what the record says of the checkpoint's format, its size, its accuracy and the run, in that order."""
    summary = record["summary"]
    if "variants" in summary:
        yield "source", f"{record['source']['name']}, {size(summary['source_bytes'])}"
        yield from _earlier_roundings(summary["variants"][0])
        yield from variants.facts(summary["variants"])
    if not summary.get("files"):
        return
    if not summary["tensors"]:
        yield "size", _size_in_files(summary)
        return
    yield from _formats(summary, record["command"])
    yield from _earlier_roundings(summary)
    yield from _coverage(summary, record["command"])
    yield "size", _size(summary)
    yield from accuracy_facts(record)
    yield from _run(record.get("run", {}), summary)


def _formats(summary: Json, command: str) -> Iterator[Fact]:
    yield "format", _format(summary, command)
    for entry in summary.get("formats", ()):
        layers = "; ".join(entry["layers"])
        yield entry["precision"], f"{entry['scheme']} in {counted(entry['tensors'], 'tensor')}: {layers}"
    if kv_cache := summary.get("kv_cache"):
        yield "KV cache", kv_cache


def _format(summary: Json, command: str) -> str:
    layout = summary["layout"]
    schemes = ", ".join(summary["schemes"])
    if layout == UNRESOLVED:
        return "packed, in a way that only its missing config can tell"
    if not summary["quantized_tensors"]:
        if not schemes:
            return "unquantized"
        relation = "rounded to" if command == "quantize" else "decoded from"
        return f"unquantized, {relation} {schemes}"
    if mixed := summary.get("formats"):
        words = " and ".join(f"{entry['precision']} ({entry['scheme']})" for entry in mixed)
    elif precisions := summary.get("precisions"):
        words = f"{' and '.join(precisions)} ({schemes})"
    else:
        words = schemes
    return f"{words}, in the {layout} layout"


def _earlier_roundings(summary: Json) -> Iterator[Fact]:
    if schemes := summary.get("source_schemes"):
        yield "source", f"rounded to {', '.join(schemes)} already; the figures are against it, not the original"
    if schemes := summary.get("earlier_schemes"):
        yield "made from", f"weights that had been rounded to {', '.join(schemes)}"


def _coverage(summary: Json, command: str) -> Iterator[Fact]:
    """Yields how much of the checkpoint is quantized, and why the rest is not."""
    if summary["layout"] == UNRESOLVED:
        return
    if not (summary["quantized_tensors"] or command == "quantize"):
        yield "tensors", f"{counted(summary['tensors'], 'tensor')} with {summary['parameters']:,} parameters"
        return
    shares = f"{percent(summary['quantized_share'])} of all {summary['parameters']:,} parameters"
    if summary.get("linear_share") is not None:
        shares = f"{percent(summary['linear_share'])} of the linear layers, and {shares}"
    rounded_tensors = sum(summary["schemes"].values())
    yield "quantized", f"{rounded_tensors:,} of {summary['tensors']:,} tensors: {shares}"
    if summary.get("unquantized"):
        yield "unquantized", _unquantized(summary)


def _unquantized(summary: Json) -> str:
    entries = summary["unquantized"]
    reasons = []
    for entry in entries[:MOST_REASONS]:
        reason = _PLAINER_REASONS.get(entry["reason"], entry["reason"])
        share = entry["parameters"] / max(summary["parameters"], 1)
        reasons.append(f"{reason} ({counted(entry['tensors'], 'tensor')}, {percent(share)})")
    if len(entries) > MOST_REASONS:
        reasons.append("and more")
    return "; ".join(reasons)


def _size_in_files(summary: Json) -> str:
    return f"{size(summary['bytes'])} in {counted(summary['files'], 'file')}"


def _size(summary: Json) -> str:
    words = _size_in_files(summary)
    if "source_bytes" in summary:
        words = f"{size(summary['source_bytes'])} → {words}"
    if summary["layout"] != UNRESOLVED:
        words += f", {summary['bits_per_weight']:.2f} bits per weight"
    return words


def _run(run: Json, summary: Json) -> Iterator[Fact]:
    if "device" in run:
        words = f"{run['seconds']:.1f} s on {run['device']} ({run['device_reason']})"
        if run.get("resumed_files"):
            words += f", {run['resumed_files']:,} of {counted(summary['files'], 'file')} resumed"
        yield "took", words
    if pushed := run.get("pushed"):
        yield "pushed", f"{pushed['repository']} at {pushed['commit']}"
