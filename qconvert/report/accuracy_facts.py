"""The summary's lines on accuracy: the weights' error, what was done to the weights, and what a run measured."""

import heapq
from collections.abc import Iterator, Sequence

from qconvert.io.json_documents import Json
from qconvert.methods import METHODS, moves_weights
from qconvert.report import usual, verdicts
from qconvert.report.wording import Fact, counted, listed, number, percent

RECOGNISED = {
    "rescaling": "rescaled channels, as from SmoothQuant or AWQ",
    "compensation": "error compensation, as from GPTQ",
    "tuning": "tuned rounding, as from auto-round",
}
BF16_ERROR = 0.002  # the most relative error that rounding to 16 bits usually gives
LAYERS_NAMED = 3  # of those where the error rises most
_ROUNDED = {"weights": "weights", "activations": "activations", "kv_cache": "the KV cache"}
_ROTATED = {"residual": "the residual stream", "values": "attention's values"}
_TEXTS = {
    "file": "{name}",
    "held-out": "rows of {name} that the weights were not fitted to",
    "sampled": "text that the source wrote",
    "built-in": "Python's language reference",
    "probes": "short built-in passages or seeded noise",
}


def accuracy_facts(record: Json) -> Iterator[Fact]:
    """Yields the measures of error, and what was done to the weights that bears on them."""
    summary = record["summary"]
    if summary.get("relative_error") is not None:
        yield "error", _error(summary)
    if adapter := record.get("options", {}).get("adapter"):
        yield "adapter", f"{adapter}, merged"
    if transform := summary.get("transform"):
        yield "transform", _transform(transform)
    if method := summary.get("method"):
        yield "method", _method(method)
    if recognised := summary.get("recognised"):
        kinds = [f"{RECOGNISED[kind]}, in {counted(count, 'weight')}" for kind, count in recognised.items()]
        yield "recognised", "; ".join(kinds)
    if logits := summary.get("logits"):
        yield from _run_of_the_model(logits, summary)
    elif record["command"] != "inspect" and not record.get("run", {}).get("dry_run"):
        yield from unmeasured([summary], record["loads"], "Measure it with verify --against SOURCE --logits")


def unmeasured(summaries: Sequence[Json], loads: list[Json], advice: str) -> Iterator[Fact]:
    """Yields a line if an engine will round more than these checkpoints' weights, and no run has shown the harm."""
    rounded = verdicts.unmeasured_roundings(summaries)
    if not rounded:
        return
    if verdicts.is_diffusion_model(loads):
        advice = "Compare its pictures with the source's"
    what = listed([_ROUNDED[kind] for kind in rounded])
    yield "accuracy", f"not measured. Engines round {what} too, which the weights' error does not show. {advice}"


def _error(summary: Json) -> str:
    if not summary["relative_error"]:
        source = "transformed source" if summary.get("transform") else "source"
        return f"none: the values are the {source}'s"
    error = percent(summary["relative_error"])
    snr = number(summary["snr_db"], ".1f")
    cosine = number(summary["cosine"], ".5f")
    return f"{error}{_error_context(summary)}; SNR {snr} dB, cosine {cosine}"


def _error_context(summary: Json) -> str:
    """Returns the words that follow the weights' error: what it is measured against, or how usual it is."""
    error = summary["relative_error"]
    if schemes := summary.get("source_schemes"):
        return f" from its {', '.join(schemes)} source, whose own error is not counted"
    if schemes := summary.get("earlier_schemes"):
        return f", with that of its earlier rounding to {', '.join(schemes)}"
    place = " in the weights, against the transformed source" if summary.get("transform") else " in the weights"
    if moves_weights(summary.get("rounding")) or summary.get("recognised"):
        return f"{place}, which its method moves on purpose to bring the outputs closer"
    if summary.get("transform"):
        return place
    if usual.has_coarse_inputs(summary):
        return " in the weights alone. Rounding the inputs can do far more harm, which only a KL divergence shows"
    rounds_more = bool(verdicts.run_time_roundings(summary))
    if summary["quantized_tensors"] and (usual_range := usual.error_range(summary)):
        low, high = usual_range
        comparison = _compared_with_usual(error, low / usual.ERROR_SLACK, high * usual.ERROR_SLACK)
        span = f"{percent(low)} to {percent(high)}"
        if not rounds_more:
            return f", {comparison} this scheme ({span})"
        if comparison == "as usual for":  # which would read as a verdict on the whole model
            return f" in the weights alone, where this scheme usually has {span}"
        return f" in the weights alone, {comparison} this scheme ({span})"
    if not summary["quantized_tensors"] and error <= BF16_ERROR:
        return f", as usual for rounding to 16 bits (up to {percent(BF16_ERROR)})"
    return place if rounds_more else ""


def _compared_with_usual(value: float, low: float, high: float) -> str:
    if value < low:
        return "below the usual for"
    return "as usual for" if value <= high else "ABOVE the usual for"


def _transform(transform: Json) -> str:
    steps = []
    if rotated := transform.get("rotated"):
        steps.append(f"rotated {listed([_ROTATED.get(part, part) for part in rotated])}")
    if smoothed := transform.get("smoothed"):
        steps.append(f"smoothed {counted(smoothed, 'group')} of channels")
    words = "; ".join(steps) or f"{transform['name']}, which changed nothing"
    if tokens := transform.get("tokens"):
        words += f", from {counted(tokens, 'token')}"
    return words


def _method(method: Json) -> str:
    title = METHODS[method["name"]].title
    words = f"{title} on {method['tokens']:,} tokens for {counted(method['weights'], 'weight')}"
    if method["searched"]:
        words += f", and the search for {method['searched']:,} outside the decoder layers or reached by no token"
    error = percent(method["output_error"])
    nearest_error = percent(method["rtn_output_error"])
    return f"{words}; median output error {error}, where rounding to nearest has {nearest_error}"


def _run_of_the_model(logits: Json, summary: Json) -> Iterator[Fact]:
    """Yields what --logits measured, how it was measured, and where the error comes from."""
    if "cosine" in logits:
        mean = number(logits["cosine"], ".5f")
        least = number(logits["min_cosine"], ".5f")
        yield "logits", f"cosine of embeddings {mean}, and at worst {least}"
    else:
        yield "logits", _predictions(logits, summary)
    if logits.get("kl_median") is not None:
        median, tail, worst = (number(logits.get(key)) for key in ("kl_median", "kl_p99", "kl_max"))
        yield "KL spread", f"median {median}, 99th percentile {tail}, maximum {worst}"
    yield "measured", f"on {text_of(logits)}{_what_was_rounded(logits)}"
    if rises := _largest_rises(logits.get("layers") or ()):
        yield "error rises", f"most in {listed(rises)}"


def _predictions(logits: Json, summary: Json) -> str:
    """Spells what --logits measured on a model that predicts tokens or classes."""
    words = f"KL {number(logits['kl'])}"
    if logits.get("kl_stderr") is not None:
        words += f" ± {number(logits['kl_stderr'], '.2g')}"
    if schemes := summary.get("source_schemes"):
        words += f" from its {', '.join(schemes)} source"
    if usual_range := usual.kl_range(summary, logits):
        kind, low, high = usual_range
        comparison = _compared_with_usual(logits["kl"], low / usual.KL_SLACK, high * usual.KL_SLACK)
        span = f"{low:.2g} to {high:.2g}"
        if "kv_cache" in logits.get("simulated", ()):
            span += " with an unrounded KV cache"
        form = f"{kind.family} {kind.precision}"
        if kind.is_fitted:
            form += " with fitted weights"
        words += f", {comparison} a small model in {form} ({span})"
    words += f"; top-1 agreement {percent(logits['top1_agreement'])}"
    if logits["source_perplexity"] is None:
        return words
    before = number(logits["source_perplexity"], ".4g")
    after = number(logits["perplexity"], ".4g")
    return f"{words}, perplexity {before} → {after}"


def text_of(logits: Json) -> str:
    """Spells what a model was run on, such as "8,176 tokens of notes.txt, in sequences of up to 512"."""
    noun = _unit_of(logits)
    words = counted(logits["tokens"], noun)
    if text := logits.get("text"):
        origin = _TEXTS.get(text["kind"], "{name}").format(name=text.get("name") or "a file")
        words += f" of {origin}" if noun == "token" else f" from {origin}"
    if noun == "token" and logits.get("sequence_length"):
        words += f", in sequences of up to {logits['sequence_length']:,}"
    return words


def _unit_of(logits: Json) -> str:
    """Returns what `tokens` counts. A language model whose figures are not finite is known by its layers."""
    if "cosine" in logits:
        return "input"
    return "token" if logits["source_perplexity"] is not None or logits.get("layers") else "prediction"


def _what_was_rounded(logits: Json) -> str:
    """Returns the words that follow the text. A report from before `simulated` gets none."""
    if "simulated" not in logits:
        return ""
    rounded = [_ROUNDED.get(kind, kind) for kind in logits["simulated"]]
    if logits["simulated"] == ["weights"]:
        return ", with only the weights rounded"
    return f", with {listed(rounded) or 'nothing'} rounded"


def _largest_rises(layers: Sequence[Json]) -> list[str]:
    """Names the layers that add most to the hidden state's relative error, each with the error before and after."""
    rises = []
    before: float | None = 0.0
    for layer in layers:
        after = layer["error"]
        if before is not None and after is not None and after > before:
            rises.append((after - before, f"{layer['name']} ({percent(before)} → {percent(after)})"))
        before = after
    return [words for _, words in heapq.nlargest(LAYERS_NAMED, rises, key=lambda rise: rise[0])]
