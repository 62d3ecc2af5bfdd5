"""A quantization in one given layout: a decision for each layer, and the operations that follow from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from qconvert.engines.spelling import spelled_for_vllm
from qconvert.errors import InputError
from qconvert.layouts.base import FLOATS, Description, WriterOptions
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.settings import without_quantization
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import View, Weight, dense, geometry_of, input_scale_of, oriented
from qconvert.models.names import is_later_expert
from qconvert.models.roles import BY_DEFAULT, LINEAR_TO_LOADERS, OPTIONAL, Role
from qconvert.models.stacks import Stacking, experts_in_stack
from qconvert.plan import experts
from qconvert.plan.conversions import convert, dropped_note, keep, keeps_codes
from qconvert.plan.decide import Layer, decide
from qconvert.plan.operations import Operation
from qconvert.plan.plan import UnshardedPlan
from qconvert.plan.reading_back import read_back
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes import formats
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import SCHEMES, Scheme
from qconvert.storage.header import Tensor


def layers_of(source: StoredModel, layout: str | None) -> Iterator[Layer]:
    weights = source.reading.weights
    for name, weight in weights.items():
        role, obstacle, module = source.model.role(name), None, weight.module
        if role is Role.CONV1D and layout != DENSE:
            obstacle = "Conv1D layer, which loaders do not run quantized; --layout dense can round it"
        elif role not in BY_DEFAULT and role not in OPTIONAL:
            obstacle = role.value
        elif not weight.scheme and weight.data.tensor.dtype not in FLOATS:
            obstacle = f"stored as {weight.data.tensor.dtype}"
        fused = experts_in_stack(name) if role is Role.STACKED_EXPERTS else source.model.scheme_set(module)
        held = weight.scheme and SCHEMES.get(weight.scheme.name, weight.scheme)
        # A tensor that is no module's `.weight` goes by its own name, which no module may shadow.
        yield Layer(name if module in weights else module, name, role, fused, held, obstacle)


class LayoutPlanner:
    """Construction raises InputError if the layout cannot do what is asked."""

    def __init__(self, source: StoredModel, request: Request, layout: str, layers: Sequence[Layer]) -> None:
        self.source, self.request, self.layout, self.layers = source, request, layout, layers
        self.kind = kind = WRITERS.get(layout)
        cannot_shape = cache(kind.cannot_shape) if kind else lambda *_: None
        self.decisions = decide(
            request.recipe,
            layers,
            source.model.absent_heads,
            lambda layer, scheme: cannot_shape(scheme, *self._facing(layer).geometry[1:]),
        )
        # A model repeats a few kinds of layer, and one of each tells all that a choice of layout depends on.
        self.sample = list({self._kind(layer): layer for layer in reversed(layers)}.values())[::-1]
        chosen = [(layer, scheme) for layer in self.sample if (scheme := self.decisions[layer.module].scheme)]
        if not chosen:
            raise self._nothing_to_do()
        if kind and (problem := kind.cannot_hold([scheme for _, scheme in chosen])):
            raise InputError(f"--layout {layout} does not fit: {problem}.")
        keeps_inputs = all(input_scale_of(self._facing(layer)) and layer.held == scheme for layer, scheme in chosen)
        options = WriterOptions(
            source.model,
            activations=request.activations or ("static" if keeps_inputs else None),
            ragged=any(scheme.is_ragged(self._facing(layer).geometry[2]) for layer, scheme in chosen),
            experts=any(layer.role is Role.STACKED_EXPERTS or layer.fused.endswith("experts") for layer, _ in chosen),
            powers_of_two=request.rule.name == "pow2",
        )
        # The dense layout holds the values that compressed-tensors would.
        self.writer = (kind or CompressedTensorsWriter)(options)
        asked, targets = request.activations, [op.target for op in self._operations(self.sample)]
        if asked in ("static", "dynamic") and all(target.activations != asked for target in targets):
            raise InputError(f"--activations {asked} does not apply to {chosen[0][1].name} in the {layout} layout.")
        self.chosen = [layer for layer, _ in chosen]

    @property
    def forced(self) -> list[str]:
        """The layers that stay unquantized only because the format cannot hold them."""
        return [module for module, decision in self.decisions.items() if decision.forced]

    @property
    def parameters(self) -> int:
        """How many it quantizes."""
        weights = self.source.reading.weights
        return sum(weights[layer.name].parameters for layer in self.layers if self.decisions[layer.module].scheme)

    def draft(self, sketch: bool = False) -> UnshardedPlan:
        """A sketch has only the first of a layer's experts, which is all that an engine's verdict needs."""
        source, notes = self.source, []
        if forced := self.forced:
            notes.append(
                f"{len(forced)} layers stay dense because the format cannot hold them or a fused partner, "
                f"such as {forced[0]}: {self.decisions[forced[0]].reason}."
            )
        split = [layer for layer in self.chosen if self.kind and layer.role is Role.STACKED_EXPERTS]
        stamp = Stamp(
            source.model_format(self._facing(self.chosen[0])).name,
            stacked_experts=self._stacking(split[0]).value if split else source.reading.stamp.stacked_experts,
        )
        layers = [layer for layer in self.layers if not is_later_expert(layer.module)] if sketch else self.layers
        operations = list(self._operations(layers, sketch))
        config = without_quantization(source.checkpoint.config) | self.writer.settings
        notes += [] if sketch else dropped_note(source, operations)
        draft = UnshardedPlan(self.layout, operations, stamp, notes, config, self._describe)
        whole = self._describe(operations)
        if source.model.vllm:
            whole = spelled_for_vllm(whole, read_back(source, replace(draft, whole=whole)))
        return replace(draft, whole=whole)

    def _describe(self, operations: Sequence[Operation]) -> Description:
        model, targets = self.source.model, [op.target for op in operations]
        if not (quantized := [target for target in targets if target.scheme]):
            return Description()
        kept = [t.module for t in targets if not t.scheme and model.role(t.name) in LINEAR_TO_LOADERS]
        return self.writer.describe(quantized, kept + model.absent_heads)

    def _kind(self, layer: Layer) -> tuple[object, ...]:
        weight, decided = self.source.reading.weights[layer.name], self.decisions[layer.module].scheme
        leaf, is_expert = layer.module.rpartition(".")[2], layer.fused.endswith("experts")
        return leaf, is_expert, layer.role, weight.shape, layer.held, decided, len(weight.extras)

    def _stacking(self, layer: Layer) -> Stacking:
        return experts.known_stacking(self.source.model, layer.name)

    def _facing(self, layer: Layer) -> Weight:
        """The weight with its output channels as rows."""
        weight = self.source.reading.weights[layer.name]
        if layer.role is Role.STACKED_EXPERTS:
            return oriented(weight, self._stacking(layer).is_transposed)
        return oriented(weight, True) if layer.role is Role.CONV1D else weight

    def _operations(self, layers: Iterable[Layer], sketch: bool = False) -> Iterator[Operation]:
        source = self.source
        for layer in layers:
            scheme, reason, _, _ = self.decisions[layer.module]
            if scheme is None:
                weight = source.reading.weights[layer.name]
                yield keep(weight, source.model_format(weight), reason)
                continue
            weight = self._facing(layer)
            views: Iterable[tuple[str, View]] = ((weight.name, weight),)
            if self.kind and layer.role is Role.STACKED_EXPERTS:
                views = experts.split(weight, self._stacking(layer)).items()
                views = (pair for pair in views if not sketch or not is_later_expert(pair[0]))
            for name, view in views:
                scale_format = self._scale_format(weight, view, scheme)
                if self.kind:
                    target = self.writer.weight(
                        name.removesuffix(".weight"), geometry_of(view)[1:], scheme, scale_format
                    )
                else:
                    dtype = source.model_format(weight).dtype if weight.scheme else weight.data.tensor.dtype
                    target = dense(Tensor(name, str(dtype), weight.shape), weight.transposed)
                yield convert(source, view, target, reason, scheme, scale_format, self.request.rule)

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
        telling = [layer for layer in self.sample if layer.role in BY_DEFAULT]
        telling = telling or [layer for layer in self.sample if layer.role in OPTIONAL]
        why = "it has no linear layer's weight, which is a matrix whose name ends in .weight"
        if telling:
            module = telling[0].module
            why = f"every layer would stay dense, as {module} does ({self.decisions[module].reason})"
        return InputError(f"Nothing in {self.source.checkpoint.label} would be quantized: {why}.")
