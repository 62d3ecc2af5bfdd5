"""One decoder layer's weights, quantized in the order in which it uses them.

Two streams pass through the model: the source's, and that of the model as quantized so far. Each weight is fitted to
give the source's outputs from the quantized stream's inputs, so it also makes up for the error that came before it.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from qconvert.backends.reference import as_tile
from qconvert.inference.layered_model import Call, Carried, LayeredModel, Stop, hidden_of, require_finite
from qconvert.inference.recording import Key, watching
from qconvert.methods.gptq import solver
from qconvert.methods.gptq.replay import Replay
from qconvert.models.names import expert_in, in_any_expert
from qconvert.plan.operations import Quantize
from qconvert.runtime.chosen_codes import Chosen, OutputError
from qconvert.runtime.preparation import Prepared
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import Slice, Stack, geometry_of

STRIP = 512  # columns of a Hessian at a time, so that only half of it is computed
_SUMS = ("AddBackward", "ViewBackward", "UnsafeViewBackward", "CloneBackward", "ToCopyBackward")


@dataclass(frozen=True)
class Matrix:
    op: Quantize
    index: int  # in the operation's batch
    shared: float | None
    stored: str  # the source's name for the tensor that it lies in
    values: Tensor  # a view of that tensor, with output channels as rows


@dataclass
class Stage:
    """The weights that take one input. For experts, it is one such set in each."""

    routed: bool
    families: set[str] = field(default_factory=set)  # parameters' names, with a star for an expert's number
    source_inputs: dict[int, Tensor] = field(default_factory=dict)  # by batch; not for experts, whose tokens differ


class Sample(NamedTuple):
    """One batch's tokens, as rows."""

    inputs: Tensor
    source_inputs: Tensor | None = None
    drift: Tensor | None = None  # what the residual stream lacks, for a weight whose output is added to it
    gains: Tensor | None = None  # of each token


def compensate_layer(
    model: LayeredModel,
    number: int,
    tensors: Mapping[str, Tensor],
    prepared: Sequence[Prepared],
    source_calls: Sequence[Call],
    calls: Sequence[Call],
) -> tuple[Chosen, list[Carried], list[Carried]]:
    """`tensors` are the layer's, and are overwritten. The last batch is held out. Returns both streams' outputs too."""
    layer, chosen, replay = model.layers[number], Chosen(), Replay(model.layers[number])
    prefix, matrices = model.name_of(layer), _matrices(model, tensors, prepared)
    with _quick_products():
        with replay.learning(len(calls)):
            stages, source_outputs = _trace(layer, prefix, source_calls, {in_any_expert(name) for name, _ in matrices})
        require_finite(prefix, "outputs", [hidden_of(each.output) for each in source_outputs])
        writers = _writers(layer, prefix, source_calls[-1])
    drifts = [_rows(wanted.hidden) - _rows(call.hidden) for wanted, call in zip(source_calls, calls, strict=True)]
    gains = [_token_gains(hidden_of(each.output)) for each in source_outputs] if writers else []
    while stages:
        with _quick_products():
            seen = _inputs(replay, prefix, stages, calls)
        stage, peak = stages.pop(0), 0.0
        for keys, inputs in seen.items():
            members = [each for key in keys for each in matrices.get(key, ())]
            members = [each for each in members if each.values.shape[1] == next(iter(inputs.values())).shape[1]]
            if not members:
                continue
            require_finite(members[0].op.target.module, "inputs", list(inputs.values()))
            peak = max(peak, *(x.abs().amax().item() for x in (*inputs.values(), *stage.source_inputs.values())))
            samples = {place: Sample(x) for place, x in inputs.items()}
            is_paired = {n: x.shape for n, x in inputs.items()} == {n: x.shape for n, x in stage.source_inputs.items()}
            if is_paired:
                samples = {place: Sample(x, stage.source_inputs[place]) for place, x in inputs.items()}
            writes = is_paired and len(members) == 1 and keys[0][0] in writers
            if writes:
                samples = {n: each._replace(drift=drifts[n], gains=gains[n]) for n, each in samples.items()}
            held_out = samples.get(len(calls) - 1)
            fitted = [each for each in samples.values() if each is not held_out]
            before = members[0].values.to(torch.float32, copy=True) if writes and stages else None
            for alike in _alike(members) if fitted else ():
                _solve(alike, fitted, held_out, chosen)
            if before is not None:
                with _quick_products():
                    for place, each in samples.items():
                        drifts[place] += _lack(each._replace(drift=None), before, members[0].values.float())
        changed = [each for (name, _), own in matrices.items() if in_any_expert(name) in stage.families for each in own]
        # Engines keep one input scale for a layer's experts, and an idle one has no inputs of its own.
        chosen.input_amax |= {each.op.target.module: peak for each in changed if seen}
        parameters = {model.parameter_of[each.stored] for each in changed}
        model.fill({name: held for name, held in tensors.items() if model.parameter_of[name] in parameters})
    with _quick_products():
        return chosen, source_outputs, [replay.run(call, place, False) for place, call in enumerate(calls)]


def _matrices(
    model: LayeredModel, tensors: Mapping[str, Tensor], prepared: Sequence[Prepared]
) -> dict[Key, list[Matrix]]:
    """By the parameter, and the expert within it, whose inputs they take."""
    found = defaultdict(list)
    for op, shared, _ in prepared:
        if not isinstance(op, Quantize) or not op.target.parameters:
            continue
        for index in range(geometry_of(op.source)[0]):
            view, *others = op.source.members[index] if isinstance(op.source, Stack) else (op.source,)
            weight = view.weight if isinstance(view, Slice) else view
            held, parameter = tensors[weight.name], model.parameter_of[weight.name]
            if others or held.ndim not in (2, 3):
                continue
            batch = (held.mT if weight.transposed else held).view(weight.geometry)
            place = view.index if isinstance(view, Slice) else index % len(batch)
            values = batch[place, view.first :: view.step][: view.rows] if isinstance(view, Slice) else batch[place]
            expert = expert_in(weight.name)
            is_stacked = model.model.get_parameter(parameter).ndim == 3
            key = parameter, (expert.number if expert else place) if is_stacked else None
            found[key].append(Matrix(op, index, None if shared is None else float(shared[index]), weight.name, values))
    return dict(found)


def _trace(layer: Module, prefix: str, calls: Sequence[Call], wanted: set[str]) -> tuple[list[Stage], list[Carried]]:
    """Runs the source's stream, to learn the order of the weights and what each was given."""
    stages: list[Stage] = []
    outputs: list[Carried] = []
    last: Tensor | None = None

    def see(key: Key, x: Tensor) -> None:
        nonlocal last
        if (family := in_any_expert(key[0])) not in wanted:
            return
        stage = next((stage for stage in stages if family in stage.families), None)
        if stage is None:
            routed = key[1] is not None or family != key[0]
            if x is not last or stages[-1].routed != routed:
                stages.append(Stage(routed))
            (stage := stages[-1]).families.add(family)
            last = x
        if not stage.routed and len(outputs) not in stage.source_inputs:
            stage.source_inputs[len(outputs)] = x.flatten(0, -2).to("cpu", copy=True)

    with watching(layer, see, prefix):
        for call in calls:
            outputs.append(call.run(layer))
    return stages, outputs


def _inputs(
    replay: Replay, prefix: str, stages: Sequence[Stage], calls: Sequence[Call]
) -> dict[tuple[Key, ...], dict[int, Tensor]]:
    """Runs the quantized stream as far as the first stage. For each set of keys that take one input: that, by batch."""
    seen: dict[Key, dict[int, Tensor]] = defaultdict(dict)
    stage, pending = stages[0], {family for each in stages for family in each.families}

    def see(key: Key, x: Tensor) -> None:
        replay.is_keeping &= (family := in_any_expert(key[0])) not in pending
        if family not in stage.families:
            return
        rows = x.flatten(0, -2)
        if not stage.routed:
            seen[key][place] = rows
            raise Stop
        rows = rows[rows.ne(0).any(1)]  # Llama 4 gives every expert every token, zeroed if it is not routed there
        if len(rows):
            seen[key][place] = rows

    with watching(replay.layer, see, prefix):
        for place, call in enumerate(calls):
            with suppress(Stop):
                replay.run(call, place, True)
    if stage.routed:
        return {(key,): inputs for key, inputs in seen.items()}
    return {tuple((name, None) for name in sorted(stage.families)): inputs for inputs in list(seen.values())[:1]}


def _writers(layer: Module, prefix: str, call: Call) -> set[str]:
    """The weights whose outputs are simply added to the residual stream, as the graph of one run shows."""
    made: dict[Any, str] = {}
    with ExitStack() as stack, torch.enable_grad():
        for name, module in layer.named_modules(prefix=prefix):
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2:

                def note(_: Module, __: Any, output: Any, name: str = name) -> None:
                    if isinstance(output, Tensor) and output.numel() == call.hidden.numel():
                        made[output.grad_fn] = f"{name}.weight"

                stack.enter_context(module.register_forward_hook(note))
        entering = call.hidden.detach().requires_grad_().clone()
        output = hidden_of(call._replace(hidden=entering).run(layer).output)

    def summands(node: Any) -> Iterator[Any]:
        yield node
        if node is not None and node not in made and node.name().startswith(_SUMS):
            for earlier, _ in node.next_functions:
                yield from summands(earlier)

    terms = set(summands(output.grad_fn))
    return {name for node, name in made.items() if node and node in terms} if entering.grad_fn in terms else set()


def _token_gains(hidden: Tensor) -> Tensor:
    """The next norm divides a token's error by its size, which for an attention sink is hundreds of times the usual."""
    sizes: Tensor = _rows(hidden).norm(dim=1, keepdim=True)
    usual = sizes.median().clamp(min=1e-20)
    return usual / sizes.clamp(min=usual / 4)


def _alike(members: Sequence[Matrix]) -> list[list[Matrix]]:
    groups = defaultdict(list)
    for each in members:
        groups[each.op.rounder, each.shared].append(each)
    return list(groups.values())


def _solve(members: Sequence[Matrix], fitted: Sequence[Sample], held_out: Sample | None, chosen: Chosen) -> None:
    rounder, shared = members[0].op.rounder, members[0].shared
    weights = [each.values.to(torch.float32, copy=True).contiguous() for each in members]
    with _quick_products():
        moments = _moments(torch.cat(weights), fitted)
    require_finite(members[0].op.target.module, "inputs' squares", [moments.hessian, moments.pull])
    for each, weight, rounded in zip(
        members, weights, solver.compensate(weights, moments, rounder, shared), strict=True
    ):
        values, op = solver.values_of(rounded, rounder, shared), each.op
        each.values.copy_(values)
        chosen.tiles[op.target.name, each.index] = as_tile(rounded.grid, rounded.scales, rounded.zeros, rounder.scaling)
        if held_out:
            rule = ScaleRule("max" if op.rule.name == "search" else op.rule.name, op.rule.margin)
            plain = replace(op, rule=rule).rounder
            # The search's global scale leaves headroom, which plain rounding would not.
            room = rounder.headroom ** (1 if rounder.scaling.global_divides else -1) if op.scheme.global_scale else 1
            its = shared and shared * room
            nearest = solver.values_of(solver.round_to_nearest(weight, plain, its), plain, its)
            with _quick_products():
                source = held_out.inputs if held_out.source_inputs is None else held_out.source_inputs
                outputs = [source.to(weight) @ weight.T, *(_lack(held_out, weight, q) for q in (values, nearest))]
            sums = [
                (y * (1 if held_out.gains is None else held_out.gains)).double().square().sum().item() for y in outputs
            ]
            earlier = chosen.errors.get(op.target.name, OutputError(0, 0, 0))
            chosen.errors[op.target.name] = OutputError(*np.add(earlier, sums).tolist())


def _lack(sample: Sample, weight: Tensor, quantized: Tensor | None = None) -> Tensor:
    """The wanted outputs less those that `quantized`, or else the weight itself, gives."""
    x = sample.inputs.float()
    lack = x.new_zeros(len(x), len(weight)) if sample.drift is None else sample.drift.clone()
    if sample.source_inputs is not None:
        lack.addmm_(sample.source_inputs.to(x) - x, weight.T)
    return lack if quantized is None else lack.addmm_(x, (weight - quantized).T)


def _moments(weight: Tensor, samples: Sequence[Sample]) -> solver.Moments:
    rows, columns = weight.shape
    hessian = weight.new_zeros(columns, columns)
    by_inputs = rows > columns and samples[0].drift is None  # the cheaper order of the same products
    pull = weight.new_zeros(columns, columns if by_inputs else rows)
    for each in samples:
        gains = 1.0 if each.gains is None else each.gains
        x = each.inputs.float() * gains
        for start in range(0, columns, STRIP):
            hessian[start : start + STRIP, start:] += x[:, start : start + STRIP].T @ x[:, start:]
        if each.source_inputs is not None:
            pull += x.T @ (each.source_inputs.to(x) * gains - x if by_inputs else _lack(each, weight) * gains)
    hessian.triu_()
    hessian += hessian.triu(1).T
    return solver.Moments(hessian, pull @ weight.T if by_inputs else pull, sum(len(each.inputs) for each in samples))


def _rows(hidden: Tensor) -> Tensor:
    return hidden.flatten(0, -2).float()


@contextmanager
def _quick_products() -> Generator[None]:
    """FP32 products may round their factors to BF16, which is all that most models keep of them anyway."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
