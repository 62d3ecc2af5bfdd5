"""Planning a dense output: each weight under its dense name and shape, with experts stacked as they were."""

from qconvert.layouts.registry import DENSE
from qconvert.layouts.settings import with_dtype, without_quantization
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import Weight, dense, weights_in
from qconvert.models.stacks import stacking_named
from qconvert.plan import experts
from qconvert.plan.alike import Operations, stand_ins_of
from qconvert.plan.assemble import assemble
from qconvert.plan.conversions import dropped_note, keep
from qconvert.plan.operations import Dequantize
from qconvert.plan.plan import Plan, UnshardedPlan
from qconvert.plan.reading_back import judged
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.storage.header import Tensor


def plan_dequantize(source: StoredModel, format: Format, max_shard_size: int | None) -> Plan:
    weights, stamp = source.reading.weights, source.reading.stamp
    stacking = stacking_named(stamp.stacked_experts) or source.model.required_stacking
    stacks = experts.stacks(weights, stacking) if stacking and source.is_quantized else {}
    restacked: dict[str, Operations] = {}
    for name, stack in stacks.items():
        members, transposed = weights_in(stack), bool(stacking and stacking.is_transposed)
        target = dense(Tensor(name, str(format.dtype), experts.dense_shape(stack, transposed)), transposed)
        restacked |= dict.fromkeys((member.name for member in members), Operations.of([]))
        # A stack takes the place of its first member.
        restacked[members[0].name] = Operations.of(
            [Dequantize(stack, target, "experts, stacked again", members[0].scheme)]
        )
    stand_ins = stand_ins_of(source, {name: name for name in restacked})
    kept = (weights[name] for name in dict.fromkeys(stand_ins) if name not in restacked)
    planned = {weight.name: keep(source, weight, _reason(weight), format) for weight in kept}
    operations = Operations.for_weights(source, stand_ins, {**planned, **restacked})
    new_stamp = Stamp(format.name, scale_rule=stamp.scale_rule, margin=stamp.margin, method=stamp.method)
    config = without_quantization(source.checkpoint.config)
    config = with_dtype(config, format.name) if source.is_quantized else config
    plan = UnshardedPlan(DENSE, operations, new_stamp, dropped_note(source, operations), config)
    return assemble(source, judged(source, plan), max_shard_size)


def _reason(weight: Weight) -> str:
    return "changed by the adapter" if weight.update else "quantized" if weight.scheme else "dense"
