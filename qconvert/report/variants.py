"""The variants in the record of `compare`: their table, and which of them is closest to the source."""

from collections.abc import Iterator, Sequence

from qconvert.inference.uncertainty import SIGNIFICANT_ERRORS, paired_difference
from qconvert.io.json_documents import Json
from qconvert.report import verdicts, wording
from qconvert.report.accuracy_facts import text_of, unmeasured
from qconvert.report.wording import Fact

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
    errors = [variant.get("logits", {}).get("kl_stderr") for variant in variants]
    if any(error is not None for error in errors):
        headings.append("±")
        for error, row in zip(errors, rows, strict=True):
            row.append(wording.number(error, ".2g"))
    return headings, rows


def facts(variants: Sequence[Json]) -> Iterator[Fact]:
    """Yields what the variants were run on and which is closest, or else that their accuracy was not measured."""
    measured = [variant for variant in variants if variant.get("logits")]
    if not measured:
        yield from unmeasured(variants, variants[0]["loads"], "Measure it with --logits")
        return
    yield "measured", f"on {text_of(measured[0]['logits'])}"
    closest_variants = closest(variants)
    if not closest_variants:
        return
    best, *ties = closest_variants
    margin = f"{SIGNIFICANT_ERRORS} standard errors of the difference"
    if ties:
        names = wording.listed([variant["name"] for variant in ties])
        yield "lowest KL", f"{best['name']}, but {names} cannot be told from it: the gap is within {margin}"
    else:
        yield "lowest KL", f"{best['name']}, by more than {margin}"


def closest(variants: Sequence[Json]) -> list[Json]:
    """Returns the variant with the lowest KL, and then those that cannot be told from it on these tokens.

    It is empty unless two or more variants have a KL, and all those have the parts from which to judge.
    """
    measured = [variant for variant in variants if variant.get("logits", {}).get("kl") is not None]
    if len(measured) < 2:
        return []
    best, *others = sorted(measured, key=lambda variant: variant["logits"]["kl"])
    ties = []
    for variant in others:
        difference = paired_difference(_parts(variant), _parts(best))
        if difference is None:
            return []
        if not difference.is_significant:
            ties.append(variant)
    return [best, *ties]


def _parts(variant: Json) -> Sequence[float]:
    parts = variant["logits"].get("kl_parts") or ()
    return () if None in parts else parts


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
