"""What a checkpoint's quantization amounts to: its W and A, and what was left unquantized and why."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.weights.weight import Weight, precision_of

MOST_REASONS = 20


class Amount(NamedTuple):
    precision: str  # empty unless it is stored quantized
    reason: str  # empty unless it is unquantized
    is_linear: bool
    parameters: int


def amount_of(weight: Weight, role: Role, is_rounded: bool, reason: str = "") -> Amount:
    """`reason` is a plan's, which says more than the role does only where the layer could have been quantized."""
    if is_rounded:
        reason = ""
    elif role in BY_DEFAULT:
        reason = "fused with a layer that is not quantized" if reason.startswith("fused with") else reason
    else:
        reason = role.value
    return Amount(precision_of(weight), reason or role.value * (not is_rounded), role in BY_DEFAULT, weight.parameters)


def coverage(amounts: Iterable[Amount]) -> Json:
    precisions, tensors, parameters, linear = Counter[str](), Counter[str](), Counter[str](), Counter[bool]()
    for each, count in Counter(amounts).items():
        precisions[each.precision] += count * each.parameters
        tensors[each.reason] += count
        parameters[each.reason] += count * each.parameters
        linear[not each.reason] += count * each.parameters * each.is_linear
    reasons = [reason for reason, _ in parameters.most_common() if reason][:MOST_REASONS]
    return {
        "precisions": [name for name, _ in precisions.most_common() if name],
        "linear_share": linear[True] / linear.total() if linear.total() else None,
        "unquantized": [{"reason": each, "tensors": tensors[each], "parameters": parameters[each]} for each in reasons],
    }
