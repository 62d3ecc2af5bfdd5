"""A record's summary as labelled lines, which the terminal, the reports and the model card all show."""

from collections.abc import Iterator

from qconvert.io.json_documents import Json
from qconvert.methods import METHODS, moves_weights
from qconvert.report.wording import UNRESOLVED, counted, number, percent, size

RECOGNISED = {
    "rescaling": "rescaled channels, as from SmoothQuant or AWQ",
    "compensation": "error compensation, as from GPTQ",
    "tuning": "tuned rounding, as from auto-round",
}
MOST_REASONS = 6
BF16_ERROR = 0.002  # the most relative error that rounding to 16 bits usually gives
_PLAINER_REASONS = {"not a matrix of a linear layer": "norms, biases and the like"}

Fact = tuple[str, str]  # a label, and the line that follows it


def summary_facts(record: Json) -> Iterator[Fact]:
    """Yields what the record says of the checkpoint's format, its size, its accuracy and the run, in that order."""
    summary = record["summary"]
    if "variants" in summary:
        yield "source", f"{record['source']['name']}, {size(summary['source_bytes'])}"
        yield from _earlier_roundings(summary["variants"][0])
    if not summary.get("files"):
        return
    if not summary["tensors"]:
        yield "size", _size_in_files(summary)
        return
    yield from _formats(summary, record["command"])
    yield from _earlier_roundings(summary)
    yield from _coverage(summary, record["command"])
    yield "size", _size(summary)
    yield from _accuracy(record)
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


def _accuracy(record: Json) -> Iterator[Fact]:
    """Yields the measures of error, and what was done to the weights that bears on them."""
    summary = record["summary"]
    if summary.get("relative_error") is not None:
        yield "error", _error(summary)
    if adapter := record.get("options", {}).get("adapter"):
        yield "adapter", f"{adapter}, merged"
    if method := summary.get("method"):
        yield "method", _method(method)
    if recognised := summary.get("recognised"):
        kinds = [f"{RECOGNISED[kind]}, in {counted(count, 'weight')}" for kind, count in recognised.items()]
        yield "recognised", "; ".join(kinds)
    if logits := summary.get("logits"):
        yield "logits", _embeddings(logits) if "cosine" in logits else _predictions(logits, summary)


def _error(summary: Json) -> str:
    if not summary["relative_error"]:
        return "none: the values are the source's"
    error = percent(summary["relative_error"])
    snr = number(summary["snr_db"], ".1f")
    cosine = number(summary["cosine"], ".5f")
    return f"{error}{_error_context(summary)}; SNR {snr} dB, cosine {cosine}"


def _error_context(summary: Json) -> str:
    """Returns the words that follow the weights' error: what it is measured against, or how usual it is."""
    from qconvert.report.usual import ERROR_SLACK, error_range, has_coarse_inputs

    error = summary["relative_error"]
    if schemes := summary.get("source_schemes"):
        return f" from its {', '.join(schemes)} source, whose own error is not counted"
    if schemes := summary.get("earlier_schemes"):
        return f", with that of its earlier rounding to {', '.join(schemes)}"
    if moves_weights(summary.get("rounding")) or summary.get("recognised"):
        return " in the weights, which its method moves on purpose to bring the outputs closer"
    if has_coarse_inputs(summary):
        return " in the weights alone. Rounding the inputs can do far more harm, which only a KL divergence shows"
    if summary["quantized_tensors"] and (usual := error_range(summary)):
        low, high = usual
        comparison = _compared_with_usual(error, low / ERROR_SLACK, high * ERROR_SLACK)
        return f", {comparison} this scheme ({percent(low)} to {percent(high)})"
    if not summary["quantized_tensors"] and error <= BF16_ERROR:
        return f", as usual for rounding to 16 bits (up to {percent(BF16_ERROR)})"
    return ""


def _compared_with_usual(value: float, low: float, high: float) -> str:
    if value < low:
        return "below the usual for"
    return "as usual for" if value <= high else "ABOVE the usual for"


def _method(method: Json) -> str:
    title = METHODS[method["name"]].title
    words = f"{title} on {method['tokens']:,} tokens for {counted(method['weights'], 'weight')}"
    if method["searched"]:
        words += f", and the search for {method['searched']:,} outside the decoder layers or reached by no token"
    error = percent(method["output_error"])
    nearest_error = percent(method["rtn_output_error"])
    return f"{words}; median output error {error}, where rounding to nearest has {nearest_error}"


def _embeddings(logits: Json) -> str:
    """Spells what --logits measured on a model that gives embeddings."""
    mean = number(logits["cosine"], ".5f")
    least = number(logits["min_cosine"], ".5f")
    return f"cosine of embeddings {mean}, and at worst {least}, on {logits['tokens']:,} inputs"


def _predictions(logits: Json, summary: Json) -> str:
    """Spells what --logits measured on a model that predicts tokens or classes."""
    from qconvert.report.usual import kl_range

    words = f"KL {number(logits['kl'])}"
    if schemes := summary.get("source_schemes"):
        words += f" from its {', '.join(schemes)} source"
    # What is usual was measured on one rounding of an original, and says nothing of two.
    is_rounded_once = not (summary.get("source_schemes") or summary.get("earlier_schemes"))
    if is_rounded_once and (usual := kl_range(summary, logits)):
        comparison = _compared_with_usual(logits["kl"], usual.low, usual.high)
        words += f", {comparison} a small model in {usual.bits} bits ({usual.low:g} to {usual.high:g})"
    words += f"; top-1 agreement {percent(logits['top1_agreement'])}"
    if logits["source_perplexity"] is None:
        return f"{words}, on {logits['tokens']:,} predictions"
    before = number(logits["source_perplexity"], ".4g")
    after = number(logits["perplexity"], ".4g")
    return f"{words}, perplexity {before} → {after}, on {logits['tokens']:,} tokens"


def _run(run: Json, summary: Json) -> Iterator[Fact]:
    if "device" in run:
        words = f"{run['seconds']:.1f} s on {run['device']} ({run['device_reason']})"
        if run.get("resumed_files"):
            words += f", {run['resumed_files']:,} of {counted(summary['files'], 'file')} resumed"
        yield "took", words
    if pushed := run.get("pushed"):
        yield "pushed", f"{pushed['repository']} at {pushed['commit']}"
