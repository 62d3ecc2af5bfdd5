"""The variants in the record of `compare`, as a table."""

from collections.abc import Sequence

from qconvert.io.json_documents import Json
from qconvert.report import verdicts, wording

HEADINGS = ("variant", "gate", "format", "should load in", "size", "bits", "error")
TEXT_COLUMNS = 4  # the rest hold numbers
MEASURE_HEADINGS = {"kl": "KL", "cosine": "cosine"}


def engines_of(variant: Json) -> str:
    """Lists the engines that should load a variant."""
    shown = verdicts.relevant(variant["loads"], variant["layout"], targets=[])
    return ", ".join(entry["engine"] for entry in shown if entry["loads"]) or "none known"


def logits_measure(variants: Sequence[Json]) -> str | None:
    """Returns the key, in a variant's `logits`, of the figure that ranks them, or None if --logits was not given."""
    for variant in variants:
        if "logits" in variant:
            return "cosine" if "cosine" in variant["logits"] else "kl"
    return None


def table(record: Json) -> tuple[list[str], list[list[str]]]:
    """Returns the headings, and a row for each variant."""
    variants = record["summary"]["variants"]
    headings = list(HEADINGS)
    rows = [_row(variant) for variant in variants]
    if measure := logits_measure(variants):
        headings.append(MEASURE_HEADINGS[measure])
        for variant, row in zip(variants, rows, strict=True):
            row.append(wording.number(variant.get("logits", {}).get(measure), ".4g"))
    return headings, rows


def _row(variant: Json) -> list[str]:
    return [
        variant["name"],
        "passed" if variant["passed"] else "failed",
        _format(variant),
        engines_of(variant),
        wording.size(variant["bytes"]),
        f"{variant['bits_per_weight']:.2f}",
        wording.percent(variant["relative_error"]),
    ]


def _format(variant: Json) -> str:
    words = ", ".join(variant["schemes"]) or "unquantized"
    if len(variant["schemes"]) == 1:  # of several, the precisions would not say which is whose
        words = " ".join([*variant.get("precisions", ()), words])
    if kv_cache := variant.get("kv_cache"):
        words += f", {kv_cache} KV cache"
    return words
