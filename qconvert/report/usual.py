"""What is usual for a scheme, to put beside a figure. docs/accuracy.md says how each range was measured."""

from pathlib import Path

from qconvert.io.json_documents import Json
from qconvert.methods import moves_weights
from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_name("usual.tsv")
# By bits, and by whether GPTQ chose the codes. They are the least and the greatest in docs/accuracy.md.
KL = {(8, False): (0.004, 0.03), (8, True): (0.004, 0.03), (4, False): (0.04, 0.4), (4, True): (0.02, 0.1)}
ERROR_SLACK = 1.1  # the table comes from a few models, and some of its ranges are a single point
LEAST_AGREEMENT = 0.5


def error_range(summary: Json) -> tuple[float, float] | None:
    """The usual relative error of a whole model's weights, with the `max` rule or the search.

    A mixture of schemes has none: the range of its coarsest would excuse any error in the others.
    """
    if len(summary["schemes"]) != 1:
        return None
    (scheme,) = summary["schemes"]
    low, _, high = rows_of(TABLE).get(scheme, "").partition("\t")
    return (float(low), float(high)) if low else None


def has_coarse_inputs(summary: Json) -> bool:
    """Whether inputs are rounded to integers or to 4 bits, which can ruin a model whose weights are as usual."""
    precisions = summary.get("precisions", ())
    has_integers = any(scheme.startswith("int") for scheme in summary["schemes"])
    return any(each.endswith("A4") or (each.endswith("A8") and has_integers) for each in precisions)


def kl_range(summary: Json, logits: Json) -> tuple[int, float, float] | None:
    """The bits of the weights, and the usual KL of a decoder in those. A mixture of widths has none.

    Nor has a model that changes most of its first choices. Where predictions are nearly flat, even ruin has a small KL.
    """
    if logits["kl"] is None or logits["source_perplexity"] is None:
        return None
    widths = {int(name[1]) for name in summary.get("precisions", ())}
    if len(widths) != 1:
        return None
    (bits,) = widths
    is_gptq = (
        "method" in summary or moves_weights(summary.get("rounding")) or "compensation" in summary.get("recognised", ())
    )
    if (bits, is_gptq) not in KL:
        return None
    low, high = KL[bits, is_gptq]
    if logits["kl"] <= high and logits["top1_agreement"] < LEAST_AGREEMENT:
        return None
    return bits, low, high
