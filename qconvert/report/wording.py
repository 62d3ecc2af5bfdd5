"""The words and figures that every rendering shares."""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

from qconvert.io.json_documents import Json
from qconvert.methods import METHODS, moves_weights

FINDING_HEADINGS = ("severity", "code", "subject", "problem", "effect", "fix")
RECOGNISED = {
    "rescaling": "rescaled channels, as from SmoothQuant or AWQ",
    "compensation": "error compensation, as from GPTQ",
    "tuning": "tuned rounding, as from auto-round",
}
UNRESOLVED = "unresolved"  # the scheme of a tensor, or the layout, that cannot be told
MOST_REASONS = 6
BF16_ERROR = 0.002
_REASONS = {"not a matrix of a linear layer": "norms, biases and the like"}
STATISTIC_HEADINGS = ("tensor", "scheme", "error", "SNR dB", "cosine", "max abs", "steps", "clipped", "flushed")


def printable(text: str) -> str:
    """Control and direction characters spelled out, so that a name from a checkpoint can do nothing but be read."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: float | None) -> str:
    if count is None:
        return "–"
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {unit}" if count < 9.995e14 else f"{count / 1e12:,.0f} TB"
    return f"{count} B"


def number(value: float | None, form: str = ".3g") -> str:
    return "–" if value is None else format(value, form)


def percent(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:.3g}%" if value < 9 else f"{100 * value:,.0f}%"


def shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes)) or "scalar"


def scheme_name(name: str) -> str:
    return "unquantized" if name == "dense" else name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def finding(entry: Json) -> str:
    # A baseline's `error` is a figure, which would read as a second severity.
    subject = "all weights" if entry["subject"] == "error" else entry["subject"]
    return f"{subject}: {entry['problem']}. {entry['effect']}. {entry['mend']}."


def checks(record: Json) -> Iterator[tuple[str, str]]:
    """What was checked, what was not, and what the user has accepted."""
    entries, reasons = record.get("checks", ()), dict[str, list[str]]()
    if ran := [each["name"] + f" ({each['note']})" * bool(each["note"]) for each in entries if each["ran"]]:
        yield "checked", ", ".join(ran)
    for each in entries:
        if not each["ran"]:
            reasons.setdefault(each["note"], []).append(each["name"])
    if reasons:
        yield "not checked", "; ".join(f"{', '.join(names)} ({reason})" for reason, names in reasons.items())
    if waivers := record.get("waivers"):
        yield "waived", ", ".join(f"{each['waiver']} ({counted(each['findings'], 'finding')})" for each in waivers)


def why_unread(record: Json) -> str | None:
    """Why the tensors' values were not read, or None if they were."""
    for check in record.get("checks", ()):
        if check["name"] == "values" and not check["ran"]:
            return str(check["note"])
    return None


def facts(record: Json) -> Iterator[tuple[str, str]]:
    summary, run = record["summary"], record.get("run", {})
    if "variants" in summary:
        yield "source", f"{record['source']['name']}, {size(summary['source_bytes'])}"
        yield from _history(summary["variants"][0])
    if not summary.get("files"):
        return
    if not summary["tensors"]:
        yield "size", f"{size(summary['bytes'])} in {counted(summary['files'], 'file')}"
        return
    yield "format", _format(summary, record["command"])
    for each in summary.get("formats", ()):
        yield (
            each["precision"],
            f"{each['scheme']} in {counted(each['tensors'], 'tensor')}: {'; '.join(each['layers'])}",
        )
    if cache := summary.get("kv_cache"):
        yield "KV cache", cache
    yield from _history(summary)
    yield from _coverage(summary, record["command"])
    before = f"{size(summary['source_bytes'])} → " if "source_bytes" in summary else ""
    files = counted(summary["files"], "file")
    is_whole = summary["layout"] != UNRESOLVED
    bits = f", {summary['bits_per_weight']:.2f} bits per weight" * is_whole
    yield "size", f"{before}{size(summary['bytes'])} in {files}{bits}"
    if summary.get("relative_error") is not None:
        yield "error", _error(summary)
    if adapter := record.get("options", {}).get("adapter"):
        yield "adapter", f"{adapter}, merged"
    if method := summary.get("method"):
        yield "method", _method(method)
    if found := summary.get("recognised"):
        yield "recognised", "; ".join(f"{RECOGNISED[kind]}, in {counted(n, 'weight')}" for kind, n in found.items())
    if logits := summary.get("logits"):
        yield "logits", _logits(logits, summary)
    if "device" in run:
        resumed = f", {run['resumed_files']:,} of {files} resumed" if run.get("resumed_files") else ""
        yield "took", f"{run['seconds']:.1f} s on {run['device']} ({run['device_reason']}){resumed}"
    if pushed := run.get("pushed"):
        yield "pushed", f"{pushed['repository']} at {pushed['commit']}"


def _format(summary: Json, command: str) -> str:
    layout, schemes = summary["layout"], ", ".join(summary["schemes"])
    if layout == UNRESOLVED:
        return "packed, in a way that only its missing config can tell"
    if not summary["quantized_tensors"]:
        return (
            f"unquantized, {'rounded to' if command == 'quantize' else 'decoded from'} {schemes}"
            if schemes
            else "unquantized"
        )
    if mixed := summary.get("formats"):
        pairs = " and ".join(f"{each['precision']} ({each['scheme']})" for each in mixed)
        return f"{pairs}, in the {layout} layout"
    precisions = " and ".join(summary.get("precisions", ()))
    return f"{f'{precisions} ({schemes})' if precisions else schemes}, in the {layout} layout"


def _history(summary: Json) -> Iterator[tuple[str, str]]:
    """The roundings that came before this checkpoint's own."""
    if schemes := summary.get("source_schemes"):
        yield "source", f"rounded to {', '.join(schemes)} already; the figures are against it, not the original"
    if schemes := summary.get("earlier_schemes"):
        yield "made from", f"weights that had been rounded to {', '.join(schemes)}"


def _is_rounded_once(summary: Json) -> bool:
    """What is usual was measured on one rounding of an original, and says nothing of two."""
    return not (summary.get("source_schemes") or summary.get("earlier_schemes"))


def _coverage(summary: Json, command: str) -> Iterator[tuple[str, str]]:
    if summary["layout"] == UNRESOLVED:
        return
    whole = f"{counted(summary['tensors'], 'tensor')} with {summary['parameters']:,} parameters"
    if not (summary["quantized_tensors"] or command == "quantize"):
        yield "tensors", whole
        return
    linear = summary.get("linear_share")
    shares = [f"{percent(linear)} of the linear layers"] * (linear is not None)
    shares.append(f"{percent(summary['quantized_share'])} of all {summary['parameters']:,} parameters")
    yield (
        "quantized",
        f"{sum(summary['schemes'].values()):,} of {summary['tensors']:,} tensors: {', and '.join(shares)}",
    )
    if kept := summary.get("unquantized"):
        reasons = [
            f"{_REASONS.get(each['reason'], each['reason'])} ({counted(each['tensors'], 'tensor')}, "
            f"{percent(each['parameters'] / max(summary['parameters'], 1))})"
            for each in kept[:MOST_REASONS]
        ]
        yield "unquantized", "; ".join(reasons) + "; and more" * (len(kept) > MOST_REASONS)


def _error(summary: Json) -> str:
    """The weights' error, with what it is against or beside what is usual."""
    from qconvert.report.usual import ERROR_SLACK, error_range, has_coarse_inputs

    error, words = summary["relative_error"], percent(summary["relative_error"])
    if not error:
        return "none: the values are the source's"
    if schemes := summary.get("source_schemes"):
        words += f" from its {', '.join(schemes)} source, whose own error is not counted"
    elif schemes := summary.get("earlier_schemes"):
        words += f", with that of its earlier rounding to {', '.join(schemes)}"
    elif moves_weights(summary.get("rounding")) or summary.get("recognised"):
        words += " in the weights, which its method moves on purpose to bring the outputs closer"
    elif has_coarse_inputs(summary):
        words += " in the weights alone. Rounding the inputs can do far more harm, which only a KL divergence shows"
    elif summary["quantized_tensors"] and (usual := error_range(summary)):
        low, high = usual
        words += f", {_against(error, low / ERROR_SLACK, high * ERROR_SLACK)} this scheme"
        words += f" ({percent(low)} to {percent(high)})"
    elif not summary["quantized_tensors"] and error <= BF16_ERROR:
        words += f", as usual for rounding to 16 bits (up to {percent(BF16_ERROR)})"
    return f"{words}; SNR {number(summary['snr_db'], '.1f')} dB, cosine {number(summary['cosine'], '.5f')}"


def _against(value: float, low: float, high: float) -> str:
    if value < low:
        return "below the usual for"
    return "as usual for" if value <= high else "ABOVE the usual for"


def _method(method: Json) -> str:
    searched = f", and the search for {method['searched']:,} outside the decoder layers or reached by no token" * bool(
        method["searched"]
    )
    title = METHODS[method["name"]].title
    return (
        f"{title} on {method['tokens']:,} tokens for {counted(method['weights'], 'weight')}{searched}; "
        "median output error "
        f"{percent(method['output_error'])}, where rounding to nearest has {percent(method['rtn_output_error'])}"
    )


def _logits(logits: Json, summary: Json) -> str:
    from qconvert.report.usual import kl_range

    if "cosine" in logits:
        cosines = (number(logits[key], ".5f") for key in ("cosine", "min_cosine"))
        return "cosine of embeddings {}, and at worst {}, on {:,} inputs".format(*cosines, logits["tokens"])
    words = f"KL {number(logits['kl'])}"
    if schemes := summary.get("source_schemes"):
        words += f" from its {', '.join(schemes)} source"
    if _is_rounded_once(summary) and (usual := kl_range(summary, logits)):
        bits, low, high = usual
        words += f", {_against(logits['kl'], low, high)} a small model in {bits} bits ({low:g} to {high:g})"
    words += f"; top-1 agreement {percent(logits['top1_agreement'])}, "
    if logits["source_perplexity"] is None:
        return f"{words}on {logits['tokens']:,} predictions"
    before, after = (number(logits[key], ".4g") for key in ("source_perplexity", "perplexity"))
    return f"{words}perplexity {before} → {after}, on {logits['tokens']:,} tokens"


def engine_result(engine: Json) -> str:
    words = (
        f"ran with version {engine['version']} on {engine['device']}, and {'passed' if engine['passed'] else 'failed'}"
    )
    if engine["model"]:
        words += f", as {engine['model']}; outputs {'finite' if engine['finite'] else 'not finite'}"
    if engine["output_error"] is not None:
        words += f", {number(engine['output_error'])} from the source's (limit {engine['max_output_error']:g})"
    return words


def worst(record: Json, count: int) -> list[Json]:
    """A norm that another tool rescaled differs from the source's on purpose, and does not count."""
    error, most = itemgetter("relative_error"), record["summary"].get("max_relative_error")
    rows = filter(error, record["tensors"])
    return heapq.nlargest(
        count, (row for row in rows if error(row) <= most) if most and record["passed"] else rows, error
    )


def finding_row(entry: Json) -> list[str]:
    return [entry[key] for key in (*FINDING_HEADINGS[:-1], "mend")]


def statistics_row(row: Json) -> list[str]:
    return [
        row["name"],
        scheme_name(row["scheme"]),
        percent(row["relative_error"]),
        number(row["snr_db"], ".1f"),
        number(row["cosine"], ".5f"),
        number(row["max_abs_error"]),
        number(row["block_error"], ".2f"),
        percent(row["clipped_share"]),
        percent(row["flushed_share"]),
    ]
