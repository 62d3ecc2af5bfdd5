"""--budget: joins the planner's choice of layers to the runtime's measurements, which the planner cannot import."""

from collections.abc import Mapping, Sequence

from qconvert.options import ReadOptions, device_of
from qconvert.plan.operations import Quantize
from qconvert.plan.quantize.bit_budget import MeasureHarms, Noise, spend_budget
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel


def within_budget(
    source: StoredModel, request: Request, bits: float, options: ReadOptions, measure_harms: MeasureHarms | None = None
) -> Recipe:
    """Returns the request's recipe with the layers that gain most lifted to 8 bits, up to an average of `bits`."""

    def measure(operations: Sequence[Quantize]) -> Mapping[str, Noise]:
        # Imported here, so that a refusal loads neither NumPy nor a compiler.
        from qconvert.backends.select import choose, workload
        from qconvert.runtime.measure.scheme_costs import survey

        searches = request.rule.name == "search"
        load = workload(source.checkpoint.size, len(operations), searches)
        device = choose(device_of(options), options.get("threads"), load)
        return survey(source.checkpoint, operations, device)

    return spend_budget(source, request, bits, measure, measure_harms)
