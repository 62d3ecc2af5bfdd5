"""What is usual for a scheme, to put beside a figure. docs/accuracy.md says how each range was measured."""

from pathlib import Path
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.methods import moves_weights
from qconvert.models.layer_table import rows_of


class KlRange(NamedTuple):
    """The least and the greatest KL divergence, in nats, of small decoders whose weights have so many bits."""

    bits: int
    low: float
    high: float


TABLE = Path(__file__).with_name("usual.tsv")
# By bits, and by whether GPTQ chose the codes. They are the least and the greatest in docs/accuracy.md.
KL = {(8, False): (0.004, 0.03), (8, True): (0.004, 0.03), (4, False): (0.04, 0.4), (4, True): (0.02, 0.1)}
ERROR_SLACK = 1.1  # the table comes from a few models, and some of its ranges are a single point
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


def kl_range(summary: Json, logits: Json) -> KlRange | None:
    """Returns the usual KL of a decoder whose weights are as wide as these. A mixture of widths has none.

    Nor has a model that changes most of its first choices. Where predictions are nearly flat, even ruin has a small KL.
    """
    if logits["kl"] is None or logits["source_perplexity"] is None:
        return None
    widths = {int(precision[1]) for precision in summary.get("precisions", ())}
    if len(widths) != 1:
        return None
    (bits,) = widths
    is_compensated = (
        "method" in summary or moves_weights(summary.get("rounding")) or "compensation" in summary.get("recognised", ())
    )
    if (bits, is_compensated) not in KL:
        return None
    low, high = KL[bits, is_compensated]
    if logits["kl"] <= high and logits["top1_agreement"] < LEAST_AGREEMENT:
        return None
    return KlRange(bits, low, high)
