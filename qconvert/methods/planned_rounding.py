"""How a plan will round each matrix, for the steps that simulate that before the plan is carried out."""

from collections.abc import Iterable
from typing import NamedTuple

from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.layouts.served import usual_input_scheme
from qconvert.plan.operations import Operation, Quantize
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import weights_in

# The share of plain rounding's squared error in the weights that a method which moves them leaves, roughly.
FITTED_ERROR_SHARE = 0.3


class Rounding(NamedTuple):
    """How one matrix will be rounded."""

    weights: Scheme
    inputs: Scheme | None
    weight_error_share: float  # of plain rounding's squared error, that the method leaves

    @property
    def weight_rounder(self) -> ActivationRounder:
        """Rounds a matrix much as the conversion will. A block of several rows counts as one row."""
        scheme = self.weights
        block = (1 if scheme.block[0] else None, scheme.block[1])
        return ActivationRounder(
            Scheme(scheme.element, block, scheme.scale_format, scheme.global_scale, scheme.is_asymmetric)
        )


def roundings_of(operations: Iterable[Operation], moves_weights: bool) -> dict[str, Rounding]:
    """Returns how each stored weight that the operations quantize will be rounded, by its name."""
    share = FITTED_ERROR_SHARE if moves_weights else 1.0
    roundings: dict[str, Rounding] = {}
    for operation in operations:
        if isinstance(operation, Quantize):
            rounding = Rounding(operation.scheme, usual_input_scheme(operation.target), share)
            roundings |= {weight.name: rounding for weight in weights_in(operation.source)}
    return roundings


def weights_with_kept_codes(operations: Iterable[Operation]) -> frozenset[str]:
    """Returns the names of the source's quantized weights that the operations store again with no rounding."""
    names: set[str] = set()
    for operation in operations:
        if operation.target.scheme and not isinstance(operation, Quantize):
            names.update(weight.name for weight in weights_in(operation.source))
    return frozenset(names)
