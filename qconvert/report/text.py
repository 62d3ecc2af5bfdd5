"""The words and figures that every rendering shares."""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

from qconvert.storage.documents import Json

FINDING_HEADINGS = ("severity", "code", "subject", "problem", "effect", "mend")
RECOGNISED = {
    "rescaling": "rescaled channels, as from SmoothQuant or AWQ",
    "compensation": "error compensation, as from GPTQ",
    "tuning": "tuned rounding, as from auto-round",
}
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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def finding(entry: Json) -> str:
    return f"{entry['subject']}: {entry['problem']}. {entry['effect']}. {entry['mend']}."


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


def loads(record: Json) -> Iterator[tuple[str, str]]:
    """ComfyUI is left out for a layout that was never meant for it; the record has its verdict all the same."""
    for entry in record["loads"]:
        if entry["engine"] != "comfyui" or entry["loads"] or record["summary"]["layout"] == "comfyui":
            verdict = {True: "loads", False: "does not load", None: "not known to load"}[entry["loads"]]
            yield entry["engine"], f"{verdict} ({entry['evidence']}). {entry['reason']}"


def headline(record: Json) -> tuple[str, str]:
    run, errors = record.get("run", {}), sum(entry["severity"] == "error" for entry in record["findings"])
    if not record["passed"]:
        return "Failed", counted(errors, "error") + "; nothing was published" * ("output" in run)
    if run.get("dry_run"):
        return "Dry run", f"would write {run['output']}"
    if "output" in run:
        return "Verified", run["output"]
    if record["command"] == "compare":
        return "Passed", counted(len(record["summary"]["variants"]), "variant")
    return "Passed", (record.get("checkpoint") or record["source"])["name"]


def facts(record: Json) -> Iterator[tuple[str, str]]:
    summary, run = record["summary"], record.get("run", {})
    if "variants" in summary:
        yield "source", f"{record['source']['name']}, {size(summary['source_bytes'])}"
    if not summary.get("files"):
        return
    yield "layout", summary["layout"]
    tensors = f"{summary['tensors']:,} with {summary['parameters']:,} parameters"
    if schemes := ", ".join(f"{count:,} {name}" for name, count in summary["schemes"].items()):
        tensors += f"; {'' if summary['quantized_tensors'] else 'decoded from '}{schemes}"
        tensors += f" ({percent(summary['quantized_share'])} of parameters)"
    yield "tensors", tensors
    before = f"{size(summary['source_bytes'])} → " if "source_bytes" in summary else ""
    files = counted(summary["files"], "file")
    yield "size", f"{before}{size(summary['bytes'])} in {files}, {summary['bits_per_weight']:.2f} bits per weight"
    if summary.get("relative_error") is not None:
        yield "error", _error(summary)
    if adapter := record.get("options", {}).get("adapter"):
        yield "adapter", f"{adapter}, merged"
    if method := summary.get("method"):
        yield "method", _method(method)
    if found := summary.get("recognised"):
        yield "recognised", "; ".join(f"{RECOGNISED[kind]}, in {counted(n, 'weight')}" for kind, n in found.items())
    if logits := summary.get("logits"):
        yield "logits", _logits(logits)
    if engine := summary.get("engine"):
        yield "engine", engine_result(engine)
    if "device" in run:
        resumed = f", {run['resumed_files']:,} of {files} resumed" if run.get("resumed_files") else ""
        yield "ran", f"{run['seconds']:.1f} s on {run['device']} ({run['device_reason']}){resumed}"
    if pushed := run.get("pushed"):
        yield "pushed", f"{pushed['repository']} at {pushed['commit']}"


def _error(summary: Json) -> str:
    return (
        f"{percent(summary['relative_error'])}, SNR {number(summary['snr_db'], '.1f')} dB, "
        f"cosine {number(summary['cosine'], '.5f')}, max abs {number(summary['max_abs_error'])}, "
        f"{percent(summary['clipped_share'])} clipped, {percent(summary['flushed_share'])} flushed to zero"
    )


def _method(method: Json) -> str:
    searched = f", and the search for {method['searched']:,} outside the decoder layers or reached by no token" * bool(
        method["searched"]
    )
    return (
        f"GPTQ on {method['tokens']:,} tokens for {counted(method['weights'], 'weight')}{searched}; "
        "median output error "
        f"{percent(method['output_error'])}, where rounding to nearest has {percent(method['rtn_output_error'])}"
    )


def _logits(logits: Json) -> str:
    if "cosine" in logits:
        cosines = (number(logits[key], ".5f") for key in ("cosine", "min_cosine"))
        return "cosine of embeddings {}, and at worst {}, on {:,} inputs".format(*cosines, logits["tokens"])
    words = f"KL {number(logits['kl'])}, top-1 agreement {percent(logits['top1_agreement'])}, "
    if logits["source_perplexity"] is None:
        return f"{words}on {logits['tokens']:,} predictions"
    before, after = (number(logits[key], ".4g") for key in ("source_perplexity", "perplexity"))
    return f"{words}perplexity {before} → {after}, on {logits['tokens']:,} tokens"


def engine_result(engine: Json) -> str:
    words = (
        f"{'passed' if engine['passed'] else 'failed'} in {engine['name']} {engine['version']} on {engine['device']}"
    )
    if engine["model"]:
        words += f", as {engine['model']}; outputs {'finite' if engine['finite'] else 'not finite'}"
    if engine["output_error"] is not None:
        words += f", {number(engine['output_error'])} from the source's (limit {engine['max_output_error']:g})"
    return words


def overview(record: Json) -> list[tuple[str, str]]:
    """What a report opens with."""
    return [*facts(record), *checks(record), *loads(record), *(("note", note) for note in record["notes"])]


def worst(record: Json, count: int) -> list[Json]:
    """A norm that another tool rescaled differs from the source's on purpose, and does not count."""
    error, most = itemgetter("relative_error"), record["summary"].get("max_relative_error")
    rows = filter(error, record["tensors"])
    return heapq.nlargest(
        count, (row for row in rows if error(row) <= most) if most and record["passed"] else rows, error
    )


def finding_row(entry: Json) -> list[str]:
    return [entry[key] for key in FINDING_HEADINGS]


def statistics_row(row: Json) -> list[str]:
    return [
        row["name"],
        row["scheme"],
        percent(row["relative_error"]),
        number(row["snr_db"], ".1f"),
        number(row["cosine"], ".5f"),
        number(row["max_abs_error"]),
        number(row["block_error"], ".2f"),
        percent(row["clipped_share"]),
        percent(row["flushed_share"]),
    ]
