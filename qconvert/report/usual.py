"""What is usual for a scheme, to put beside a figure. docs/accuracy.md says how each range was measured."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.methods import moves_weights
from qconvert.models.layer_table import rows_of


class KlKind(NamedTuple):
    """The checkpoints that share a row of `KL_TABLE`."""

    precision: str  # such as W4A16
    family: str  # from `family_of`
    is_fitted: bool  # a method moved the weights, as GPTQ does


class KlRange(NamedTuple):
    """The least and the greatest KL divergence, in nats, of small decoders of one kind."""

    kind: KlKind
    low: float
    high: float


TABLE = Path(__file__).with_name("usual.tsv")
# Its columns are the precision, the family, "fitted" or "rounded", and the least and the greatest KL.
KL_TABLE = Path(__file__).with_name("usual_kl.tsv")
# The tables come from a few models, and some of their ranges are a single point.
ERROR_SLACK = 1.1
KL_SLACK = 1.25
LEAST_AGREEMENT = 0.5  # the share of first choices that a model must keep, for a small KL to mean anything


def error_range(summary: Json) -> tuple[float, float] | None:
    """Returns the usual range of a whole model's relative weight error, with the `max` rule or the search.

    A mixture of schemes has none: the range of its coarsest would excuse any error in the others.
    """
    if len(summary["schemes"]) != 1:
        return None
    (scheme,) = summary["schemes"]
    row = rows_of(TABLE).get(scheme)
    if not row:
        return None
    low, _, high = row.partition("\t")
    return float(low), float(high)


def has_coarse_inputs(summary: Json) -> bool:
    """Whether inputs are rounded to integers or to 4 bits, which can ruin a model whose weights are as usual."""
    has_integers = any(scheme.startswith("int") for scheme in summary["schemes"])
    coarse_endings = ("A4", "A8") if has_integers else ("A4",)
    return any(precision.endswith(coarse_endings) for precision in summary.get("precisions", ()))


def family_of(scheme: str) -> str:
    """Returns a scheme's name without its blocks and zero points, such as int4, fp8, fp8-e5m2 or nvfp4."""
    family, _, rest = scheme.partition("-")
    return f"{family}-e5m2" if rest.startswith("e5m2") else family


def kl_kind(summary: Json) -> KlKind | None:
    """Returns the kind of a checkpoint, or None if it mixes precisions or families, or is not quantized."""
    families = {family_of(scheme) for scheme in summary["schemes"]}
    precisions = summary.get("precisions", ())
    if len(families) != 1 or len(precisions) != 1:
        return None
    recognised = summary.get("recognised", ())
    is_fitted = "method" in summary or moves_weights(summary.get("rounding")) or "compensation" in recognised
    return KlKind(precisions[0], families.pop(), is_fitted)


def kl_range(summary: Json, logits: Json) -> KlRange | None:
    """Returns the usual KL of a decoder of this kind, if the table has it and it would not mislead.

    The table says nothing of a second rounding. Nor does a model get a range if it changes most of its first choices:
    where predictions are nearly flat, even ruin has a small KL.
    """
    if logits["kl"] is None or logits["source_perplexity"] is None:
        return None
    if summary.get("source_schemes") or summary.get("earlier_schemes"):
        return None
    kind = kl_kind(summary)
    usual = kl_ranges().get(kind) if kind else None
    if usual and logits["kl"] <= usual.high * KL_SLACK and logits["top1_agreement"] < LEAST_AGREEMENT:
        return None
    return usual


@cache
def kl_ranges() -> dict[KlKind, KlRange]:
    """Returns the rows of `KL_TABLE`."""
    lines = [line for line in KL_TABLE.read_text().splitlines() if not line.startswith("#")]
    ranges = {}
    for precision, family, weights, low, high in csv.reader(lines, delimiter="\t"):
        kind = KlKind(precision, family, is_fitted=weights == "fitted")
        ranges[kind] = KlRange(kind, float(low), float(high))
    return ranges
