"""What a checkpoint's quantization amounts to: its precisions, and what was left unquantized and why."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.weights.weight import Weight, precision_of

MOST_REASONS = 20


class Amount(NamedTuple):
    """What one weight adds to a checkpoint's coverage."""

    precision: str  # such as W4A16; empty unless it is stored quantized
    reason: str  # why it is unquantized; empty if it is not
    is_linear: bool
    parameters: int


def amount_of(weight: Weight, role: Role, is_rounded: bool, reason: str = "") -> Amount:
    """Describes one weight for `coverage`.

    `reason` is a plan's, which says more than the role does only where the layer could have been quantized.
    """
    is_linear = role in BY_DEFAULT
    if is_rounded:
        reason = ""
    elif not is_linear or not reason:
        reason = role.value
    elif reason.startswith("fused with"):  # without the other layer's name, so that all such weights count together
        reason = "fused with a layer that is not quantized"
    return Amount(precision_of(weight), reason, is_linear, weight.parameters)


def coverage(amounts: Iterable[Amount]) -> Json:
    """Returns the summary's `precisions`, `linear_share` and `unquantized`. Lists start with the most parameters."""
    parameters_by_precision: Counter[str] = Counter()
    parameters_by_reason: Counter[str] = Counter()
    tensors_by_reason: Counter[str] = Counter()
    linear_parameters = 0
    rounded_linear_parameters = 0
    for amount, count in Counter(amounts).items():
        parameters = count * amount.parameters
        if amount.precision:
            parameters_by_precision[amount.precision] += parameters
        if amount.reason:
            parameters_by_reason[amount.reason] += parameters
            tensors_by_reason[amount.reason] += count
        if amount.is_linear:
            linear_parameters += parameters
            if not amount.reason:
                rounded_linear_parameters += parameters
    unquantized = [
        {"reason": reason, "tensors": tensors_by_reason[reason], "parameters": parameters}
        for reason, parameters in parameters_by_reason.most_common(MOST_REASONS)
    ]
    return {
        "precisions": [precision for precision, _ in parameters_by_precision.most_common()],
        "linear_share": rounded_linear_parameters / linear_parameters if linear_parameters else None,
        "unquantized": unquantized,
    }
