"""A quantization in one given layout: the decisions that it can hold, and the operations that follow from them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from qconvert.engines.interface import TORCHAO
from qconvert.engines.vllm.config_spelling import spelled_for_vllm
from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.layouts.common import conv1d, stacked_experts
from qconvert.layouts.common.config_section import without_quantization
from qconvert.layouts.common.interfaces import Description, WriterOptions
from qconvert.layouts.common.module_names import names_of_draft_layer
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import WRITERS
from qconvert.layouts.stamp import Stamp
from qconvert.models.names import is_routed
from qconvert.models.roles import BY_DEFAULT, LINEAR_TO_LOADERS, OPTIONAL, Role
from qconvert.models.stacks import MLX_STACK, Stacking, experts_in_stack
from qconvert.plan import expert_views, for_mlx
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operation_choice import convert, keep, keeps_codes
from qconvert.plan.operations import Dequantize, Operation
from qconvert.plan.quantize import loaded_forms
from qconvert.plan.quantize.decisions import Layer, Selection
from qconvert.plan.quantize.kv_cache import with_cache_scales
from qconvert.plan.reading_back import read_back
from qconvert.plan.records import UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes import formats
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import MLX_SCHEMES, Scheme
from qconvert.weights.derived import batched, oriented
from qconvert.weights.weight import Slice, Stack, View, Weight, dense, geometry_of, input_scale_of, weights_in


class InLayout:
    """Construction raises InputError if the layout cannot do what is asked."""

    def __init__(self, source: StoredModel, request: Request, layout: str, selection: Selection) -> None:
        self.is_dense, writer = layout not in WRITERS, WRITERS.get(layout, CompressedTensorsWriter)
        selection = selection.of_stacks(layout) if writer.only_stacks else selection
        selection = for_mlx.selecting(selection, source.model, writer.stored) if writer.for_mlx else selection
        self.conv1d = loaded_forms.conv1d_form(layout, request.targets)
        if request.layout is None:
            selection = selection.runnable_in(layout)
        self.source, self.request, self.layout, self.selection = source, request, layout, selection
        self.splits = not (self.is_dense or writer.only_stacks)  # whether stacked experts are taken apart
        cannot_shape = (lambda *_: None) if self.is_dense else cache(writer.cannot_shape)
        self.decisions = selection.agreed(lambda layer, scheme: cannot_shape(scheme, *self._facing(layer).geometry[1:]))
        layers = [(layer, self.decisions[layer.module]) for layer in selection.layers]
        # A model repeats a few shapes of layer, and one of each tells all that the writer's options depend on.
        self.sample = list({self._shape(layer): layer for layer in reversed(selection.layers)}.values())[::-1]
        chosen = [(layer, scheme) for layer in self.sample if (scheme := self.decisions[layer.module].scheme)]
        if not chosen:
            raise self._nothing_to_do()
        schemes = [scheme for _, scheme in chosen]
        own = [f"only --layout mlx holds {each.name}" for each in schemes if each in MLX_SCHEMES.values()]
        if not self.is_dense and (problem := own[0] if own and not writer.for_mlx else writer.cannot_hold(schemes)):
            raise InputError(f"--layout {layout} does not fit: {problem}.")
        for layer, decision in layers if writer.only_stacks else ():
            if layer.role is Role.STACKED_EXPERTS and not decision.scheme:
                raise InputError(
                    f"--layout {layout} takes all experts or none, and {layer.module} would stay unquantized."
                )
        keeps_inputs = all(input_scale_of(self._facing(layer)) and layer.held == scheme for layer, scheme in chosen)
        options = WriterOptions(
            source.model,
            activations=request.activations or ("static" if keeps_inputs else None),
            ragged=any(scheme.is_ragged(self._facing(layer).geometry[2]) for layer, scheme in chosen),
            experts=any(layer.role is Role.STACKED_EXPERTS or layer.fused.endswith("experts") for layer, _ in chosen),
            powers_of_two=request.rule.name == "pow2",
            kv_cache=request.kv_cache,
            dtype=source.model_format(chosen[0][0].weight),
            int8_activations=request.int8_activations,
        )
        self.splits_all = self.splits and loaded_forms.takes_experts_one_way(source.model, layout, options.experts)
        self.writer = writer(options)  # the dense layout holds the values that compressed-tensors would
        planned = {layer.weight.name: self._operations(layer, each.scheme, each.reason) for layer, each in layers}
        operations, asked = Operations.for_weights(source, selection.stand_ins, planned), request.activations
        if asked in ("static", "dynamic") and all(op.target.activations != asked for op in operations.kinds):
            raise InputError(f"--activations {asked} does not apply to {chosen[0][1].name} in the {layout} layout.")
        if request.kv_cache and self.is_dense:
            raise InputError("--layout dense has no place for --kv-cache. Use compressed-tensors or modelopt.")
        operations = with_cache_scales(operations, source, request, self.writer) if request.kv_cache else operations
        self.metadata = self.writer.metadata(
            (name, op.target) for name, op in zip(operations.names, operations.like, strict=True)
        )
        forced = [layer for layer, decision in layers if decision.forced]
        self.forced = sum(layer.copies for layer in forced)  # unquantized only because the format cannot hold them
        self.parameters = sum(layer.copies * layer.weight.parameters for layer, each in layers if each.scheme)
        notes = [
            f"{self.forced} layers stay unquantized because the format cannot hold them, or a layer fused with them, "
            f"such as {layer.module}: {self.decisions[layer.module].reason}."
            for layer in forced[:1]
        ]
        notes += for_mlx.notes(selection, schemes) if writer.for_mlx else ()
        config = without_quantization(source.checkpoint.config) | self.writer.settings
        stamp, named = (
            self._stamp([layer for layer, _ in chosen]),
            {layer.fused for layer, each in layers if each.asked},
        )
        plan = UnshardedPlan(layout, operations, stamp, notes, config, self._describe, whole=self._describe(operations))
        self.plan, self.deployment = replace(plan, named_sets=named), read_back(source, plan, request.tensor_parallel)
        if (spelled := spelled_for_vllm(plan.whole, self.deployment)) is not plan.whole:
            self.plan = replace(self.plan, whole=spelled)
            self.deployment = read_back(source, self.plan, request.tensor_parallel)

    def _shape(self, layer: Layer) -> tuple[object, ...]:
        leaf, is_expert = layer.module.rpartition(".")[2], layer.fused.endswith("experts")
        decided = self.decisions[layer.module].scheme
        return leaf, is_expert, layer.role, layer.weight.shape, layer.held, decided, len(layer.weight.extras)

    def _stamp(self, chosen: Sequence[Layer]) -> Stamp:
        stacks = (layer for layer in chosen if self.splits and layer.role is Role.STACKED_EXPERTS)
        split = [layer for layer in stacks if not MLX_STACK.fullmatch(layer.weight.name)]
        earlier = self.source.reading.stamp.stacked_experts
        return Stamp(
            self.source.model_format(chosen[0].weight).name,
            stacked_experts=self._stacking(split[0]).value if split and not earlier else earlier,
            cache_scales=self.request.kv_cache,
        )

    def _describe(self, operations: Operations) -> Description:
        model = self.source.model
        if not (kinds := [op.target for op in operations.kinds if op.target.scheme]):
            return Description(metadata=self.metadata)
        quantized = operations.where(lambda op: op.target.scheme)
        own = self.writer.describe(
            kinds,
            ((name.removesuffix(".weight"), op.target) for name, op in quantized),
            self._unquantized_modules(operations) + model.absent_heads,
        )
        if own.quantization and (settings := loaded_forms.settings_for(kinds, self.layout, self.conv1d)):
            own = replace(own, quantization={**own.quantization, **settings})
        return replace(own, metadata={**own.metadata, **self.metadata}) if self.metadata else own

    def _unquantized_modules(self, operations: Operations) -> list[str]:
        """Those that a loader might take for linear layers. A draft layer's are also listed under vLLM's names."""
        model = self.source.model

        def role_of(op: Operation) -> Role:
            return Role.LINEAR if isinstance(op.source, Slice | Stack) else model.role(op.target.name)

        modules = []
        drafts = []
        for name, op in operations.where(lambda op: not op.target.scheme and role_of(op) in LINEAR_TO_LOADERS):
            modules.append(name.removesuffix(".weight"))
            if role_of(op) is Role.DRAFT:
                drafts += names_of_draft_layer(model, modules[-1])
        return modules + drafts

    def _stacking(self, layer: Layer) -> Stacking:
        return expert_views.known_stacking(self.source.model, layer.weight.name)

    def _facing(self, layer: Layer) -> Weight:
        """The weight with its output channels as rows."""
        if layer.role is Role.STACKED_EXPERTS:
            return expert_views.facing(self.source.model, layer.weight)
        return oriented(layer.weight, True) if layer.role is Role.CONV1D else layer.weight

    def _operations(self, layer: Layer, scheme: Scheme | None, reason: str) -> Operation | Operations:
        model = self.source.model
        if self.writer.for_mlx and layer.role is Role.TIED_HEAD:
            return Operations.of([])  # mlx-lm drops it
        is_stack = layer.role is Role.STACKED_EXPERTS
        if scheme is None:
            if is_stack and self.splits_all and expert_views.has_names_apart(model, layer.weight.name):
                return self._split(layer, None, reason)
            return keep(self.source, layer.weight, reason)
        weight = self._facing(layer)
        if self.writer.for_mlx and (stacks := for_mlx.stacks_for(self.source, weight)) is not None:
            return Operations.of([self._operation(name, weight, view, scheme, reason) for name, view in stacks.items()])
        if not self.splits or not is_stack:
            return self._operation(weight.name, weight, weight, scheme, reason)
        if name := loaded_forms.name_when_stacked(model, weight.name, self.layout):
            return Operations.of([self._stacked(name, weight, scheme, reason)])
        return self._split(layer, scheme, reason)

    def _stacked(self, name: str, weight: Weight, scheme: Scheme, reason: str) -> Operation:
        """The operation for a stack whose experts are quantized where they lie."""
        scale_format = self._scale_format(weight, weight, scheme)
        count, rows, columns = weight.geometry
        matrix = self.writer.weight(name.removesuffix(".weight"), (rows, columns), scheme, scale_format)
        target = stacked_experts.as_stack(matrix, count, name)
        if self.layout == TORCHAO:
            target = stacked_experts.as_parameter(target)
        return convert(self.source, weight, target, reason, scheme, scale_format, self.request.rule)

    def _split(self, layer: Layer, scheme: Scheme | None, reason: str) -> Operations:
        """The operations that write a stack's experts one by one. With no scheme, they stay unquantized."""
        model = self.source.model
        weight = self._facing(layer)
        if self.writer.for_mlx and not scheme and (stacks := for_mlx.stacks_for(self.source, weight)):
            return Operations.of([self._unquantized(name, view, reason) for name, view in stacks.items()])
        slices = expert_views.slices_of(model, weight, expert_views.is_numbered(model))
        kinds, like = dict[str, Operation](), []
        are_alike = is_routed(experts_in_stack(weight.name))  # then the first expert stands for the others
        for name, view in slices.items():
            if (key := name.rsplit(".", 2)[1] if are_alike else name) not in kinds:
                if scheme:
                    kinds[key] = self._operation(name, weight, view, scheme, reason)
                else:
                    kinds[key] = self._unquantized(name, view, reason)
            like.append(kinds[key])
        return Operations(list(slices), list(slices.values()), like)

    def _unquantized(self, name: str, view: View, reason: str) -> Operation:
        """The operation that writes a part of a stack as a dense tensor of its own."""
        stack = weights_in(view)[0]
        format = self.source.dense_format(stack) or self.source.model_format(stack)
        shape = geometry_of(view)[1:] if isinstance(view, Slice) else geometry_of(view)
        return Dequantize(view, dense(Tensor(name, str(format.dtype), shape)), reason, stack.scheme)

    def _operation(self, name: str, weight: Weight, view: View, scheme: Scheme, reason: str) -> Operation:
        scale_format = self._scale_format(weight, view, scheme)
        if self.is_dense:
            if weight.shape != self.source.model.shapes[weight.name]:
                raise InputError(
                    f"--layout dense cannot round {name} in place. Quantize it with another layout, then dequantize."
                )
            format = self.source.dense_format(weight)
            target = dense(Tensor(name, str(format and format.dtype), weight.shape), weight.transposed)
        else:
            target = self.writer.weight(name.removesuffix(".weight"), geometry_of(view)[1:], scheme, scale_format)
            if self.writer.for_mlx and MLX_STACK.fullmatch(name):
                target = batched(target, geometry_of(view)[0])
            if self.conv1d and self.source.model.role(weight.name) is Role.CONV1D:
                target = conv1d.as_conv1d(target, loaded_forms.fitting(self.conv1d, scheme, name))
        return convert(self.source, view, target, reason, scheme, scale_format, self.request.rule)

    def _scale_format(self, weight: Weight, view: View, scheme: Scheme) -> Format:
        if fixed := scheme.scale_format or self.request.scale_format:
            return fixed
        if self.request.fresh or not keeps_codes(view, scheme):
            return self.writer.scale_format(self.source.model_format(weight))
        # Codes that are kept need their very scales, so these are never narrowed.
        held = weight.scale_format
        is_kept = held is not None and held.name in formats.DENSE and self.writer.scale_format(held) == held
        return held if held and is_kept else formats.F32

    def _nothing_to_do(self) -> InputError:
        telling = [layer for roles in (BY_DEFAULT, OPTIONAL) for layer in self.sample if layer.role in roles]
        why = "it has no linear layer's weight, which is a matrix whose name ends in .weight"
        if telling:
            module = telling[0].module
            why = f"every layer would stay unquantized, as {module} does ({self.decisions[module].reason})"
        return InputError(f"Nothing in {self.source.checkpoint.label} would be quantized: {why}.")
