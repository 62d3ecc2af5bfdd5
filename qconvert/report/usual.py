"""What is usual for a scheme, to put beside a figure. docs/accuracy.md says how each range was measured."""

from pathlib import Path

from qconvert.models.layer_table import rows_of
from qconvert.storage.documents import Json

TABLE = Path(__file__).with_name("usual.tsv")
# By bits, and by whether GPTQ chose the codes. They are the least and the greatest in docs/accuracy.md.
KL = {(8, False): (0.004, 0.03), (8, True): (0.004, 0.03), (4, False): (0.04, 0.4), (4, True): (0.02, 0.1)}


def error_range(scheme: str) -> tuple[float, float] | None:
    """Of a whole model's relative error, with the `max` rule or the search."""
    low, _, high = rows_of(TABLE).get(scheme, "").partition("\t")
    return (float(low), float(high)) if low else None


def kl_range(summary: Json) -> tuple[int, float, float] | None:
    """With the bits that it is for. None for a mixture of widths, or for a width that has not been measured."""
    widths = {int(name[1]) for name in summary.get("precisions", ())}
    is_gptq = (
        "method" in summary or summary.get("rounding") == "gptq" or "compensation" in summary.get("recognised", ())
    )
    found = KL.get((min(widths), is_gptq)) if len(widths) == 1 else None
    return found and (min(widths), *found)
