"""--budget: the planner's choice of layers, given a way to measure them."""

from collections.abc import Mapping, Sequence

from qconvert.options import ReadOptions
from qconvert.plan.operations import Quantize
from qconvert.plan.quantize.bit_budget import Noise, spend_budget
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel


def within_budget(source: StoredModel, request: Request, bits: float, options: ReadOptions) -> Recipe:
    def measure(operations: Sequence[Quantize]) -> Mapping[str, Noise]:
        # Imported here, so that a refusal loads neither NumPy nor a compiler.
        from qconvert.backends.select import choose, workload
        from qconvert.runtime.measure.scheme_costs import survey

        load = workload(source.checkpoint.size, len(operations), request.rule.name == "search")
        device = choose(options.get("device", "auto"), options.get("threads"), load)
        return survey(source.checkpoint, operations, request.rule, device)

    return spend_budget(source, request, bits, measure)
