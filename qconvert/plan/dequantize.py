"""Planning a dequantization: each weight under its dense name and shape, with experts stacked as they were."""

from qconvert.engines import verdicts
from qconvert.layouts.registry import DENSE
from qconvert.layouts.settings import levels_of, without_quantization
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import dense, weights_in
from qconvert.models.stacks import stacking_named
from qconvert.plan import experts
from qconvert.plan.assemble import assemble
from qconvert.plan.conversions import dropped_note, keep
from qconvert.plan.operations import Dequantize, Operation
from qconvert.plan.plan import Plan, UnshardedPlan
from qconvert.plan.reading_back import read_back
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.storage.header import Tensor


def plan_dequantize(source: StoredModel, format: Format, max_shard_size: int | None) -> Plan:
    weights, stamp = source.reading.weights, source.reading.stamp
    stacking = stacking_named(stamp.stacked_experts) or source.model.required_stacking
    restacked: dict[str, Operation | None] = {}
    for name, stack in (experts.stacks(weights, stacking) if stacking else {}).items():
        members, transposed = weights_in(stack), bool(stacking and stacking.is_transposed)
        target = dense(Tensor(name, str(format.dtype), experts.dense_shape(stack, transposed)), transposed)
        restacked |= dict.fromkeys(member.name for member in members)
        restacked[members[0].name] = Dequantize(stack, target, "experts, stacked again", members[0].scheme)
    operations = []
    for name, weight in weights.items():
        if name not in restacked:
            operations.append(keep(weight, format, "quantized" if weight.scheme else "dense"))
        elif op := restacked[name]:  # a stack takes the place of its first member
            operations.append(op)
    new_stamp = Stamp(format.name, scale_rule=stamp.scale_rule, margin=stamp.margin)
    config = without_quantization(source.checkpoint.config)
    for level in levels_of(config):
        level |= dict.fromkeys(level.keys() & {"dtype", "torch_dtype"}, format.name)
    draft = UnshardedPlan(DENSE, operations, new_stamp, dropped_note(source, operations), config)
    found = verdicts(read_back(source, draft, one_file=source.checkpoint.is_file))
    return assemble(source, draft, ScaleRule(), found, max_shard_size)
