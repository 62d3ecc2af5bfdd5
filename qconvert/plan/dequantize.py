"""Planning a dequantization: each weight under its dense name and shape, with experts stacked as they were."""

from qconvert.checkpoint.header import Tensor
from qconvert.layouts.registry import DENSE
from qconvert.layouts.settings import levels_of, without_quantization
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import dense, weights_in
from qconvert.models.stacks import stacking_named
from qconvert.plan import experts
from qconvert.plan.assemble import assemble
from qconvert.plan.plan import Draft, Plan, Task
from qconvert.plan.reading_back import read_back
from qconvert.plan.source import Opened
from qconvert.plan.tasks import dropped_note, keep
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.targets import verdicts


def plan_dequantize(source: Opened, format: Format, max_shard_size: int | None) -> Plan:
    weights, stamp = source.reading.weights, source.reading.stamp
    stacking = stacking_named(stamp.stacked_experts) or source.model.required_stacking
    restacked: dict[str, Task | None] = {}
    for name, stack in (experts.stacks(weights, stacking) if stacking else {}).items():
        members, transposed = weights_in(stack), bool(stacking and stacking.is_transposed)
        target = dense(Tensor(name, str(format.dtype), experts.dense_shape(stack, transposed)), transposed)
        restacked |= dict.fromkeys(member.name for member in members)
        restacked[members[0].name] = Task("decode", stack, target, "experts, stacked again", members[0].scheme)
    tasks = []
    for name, weight in weights.items():
        if name not in restacked:
            tasks.append(keep(weight, format, "quantized" if weight.scheme else "dense"))
        elif task := restacked[name]:  # a stack takes the place of its first member
            tasks.append(task)
    new_stamp = Stamp(format.name, scale_rule=stamp.scale_rule, margin=stamp.margin)
    config = without_quantization(source.checkpoint.config)
    for level in levels_of(config):
        level |= dict.fromkeys(level.keys() & {"dtype", "torch_dtype"}, format.name)
    draft = Draft(DENSE, tasks, new_stamp, dropped_note(source, tasks), config)
    found = verdicts(read_back(source, draft, one_file=source.checkpoint.is_file))
    return assemble(source, draft, ScaleRule(), found, max_shard_size)
