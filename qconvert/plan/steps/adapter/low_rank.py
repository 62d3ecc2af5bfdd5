"""Which tensors each of an adapter's pairs of factors changes, and which way round."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import CONFIG
from qconvert.models.stacks import NUMBERED, STACKS, Stacking
from qconvert.plan.steps.adapter.draft import Draft
from qconvert.plan.steps.adapter.lora_config import SAVE_AGAIN, WITH_PEFT, Lora, Setting, endings, names_in
from qconvert.plan.steps.adapter.new_biases import add_bias
from qconvert.weights.adapter_terms import LowRank

# PEFT wraps a module once for each targeted parameter, in the order in which transformers defines them.
_DEFINED_ORDER = (
    *("weight", "bias", "w1", "v1", "w2"),
    *("gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias"),
)
_FIRST_TO_ORIENT_EXPERTS = (0, 19)  # earlier versions of PEFT take every stack for [experts, inputs, outputs]


class Experts(NamedTuple):
    """The stored tensors that transformers loads as one stack of experts."""

    matrices: list[list[str]]  # those of each expert, or else one list with the stored stack
    expert_count: int
    shape: tuple[int, ...]  # of one expert's matrix as it is stored, or as its projections would be together
    is_stack: bool
    is_transposed: bool = False  # it is [inputs, outputs]


def add_low_rank(draft: Draft, loras: Sequence[Lora]) -> None:
    scales = _Scales(draft)
    targets = set(names_in(draft.adapter, "target_parameters"))
    leaves = {target.rpartition(".")[2] for target in targets}
    by_module = defaultdict[str, list[Lora]](list)
    for lora in sorted(loras, key=lambda lora: -lora.depth):
        by_module[lora.module].append(lora)
    stacked = []
    for module, own in by_module.items():
        candidates = (f"{module}.{leaf}" for leaf in leaves)
        targeted = [name for name in candidates if not targets.isdisjoint(endings(name))]
        parameters = {}
        for name in targeted:
            experts = _experts(draft, name)
            if experts or draft.lookup(name):
                parameters[name] = experts
        if len(own) != max(len(parameters), 1):
            raise draft.misfit(f"it has {len(own)} pairs of factors for {module}, and targets {len(parameters)} there")
        if not parameters:
            _add_to_module(draft, own[0], scales.of(module, own[0]))
            continue
        for lora, name in zip(own, _in_defined_order(draft, list(parameters)), strict=True):
            if experts := parameters[name]:
                stacked.append((name, lora, experts))
            else:
                draft.edits[draft.find(name)].terms.append(LowRank(lora.a, lora.b, None, scales.of(name, lora), False))
    shown = {_shown_direction(draft, *each) for each in stacked} - {None}
    for name, lora, experts in stacked:
        is_natural = _shown_direction(draft, name, lora, experts)
        if is_natural is None:
            is_natural = next(iter(shown)) if len(shown) == 1 else _usual_direction(draft, name)
        turned = is_natural == experts.is_transposed
        term = LowRank(lora.a, lora.b, None, scales.of(name, lora, experts.expert_count), turned, experts.expert_count)
        _add_to_experts(draft, term, experts)


class _Scales:
    def __init__(self, draft: Draft) -> None:
        self.adapter = draft.adapter
        self.ranks = Setting(draft.adapter, "r", "rank_pattern")
        self.alphas = Setting(draft.adapter, "lora_alpha", "alpha_pattern")

    def of(self, name: str, lora: Lora, experts: int = 1) -> float:
        """The scale of a module's or a parameter's product. Its factors must have the rank that the config gives."""
        rank = self.ranks.of(name)
        a, b = lora.a.shape, lora.b.shape
        if min(len(a), len(b)) < 2 or not a[0] == math.prod(b[1:]) == rank * experts > 0:
            each = f" for each of {experts} experts" if experts > 1 else ""
            raise InputError(
                f"{self.adapter.label}: {CONFIG} gives {name} the rank {rank:g}{each}, but its lora_A is {list(a)} and "
                f"its lora_B {list(b)}. {SAVE_AGAIN}, or name the model that it was trained on."
            )
        return self.alphas.of(name) / (math.sqrt(rank) if self.adapter.config.get("use_rslora") else rank)


def _add_to_module(draft: Draft, lora: Lora, scale: float) -> None:
    weight = f"{lora.module}.weight"
    name = draft.lookup(weight) or draft.lookup(f"{lora.module}.in_proj_weight") or draft.find(weight)
    turned = lora.is_embedding or draft.model.is_conv1d(name.removesuffix(".weight"))
    if not draft.model.architecture and draft.adapter.config.get("fan_in_fan_out"):
        turned = True
    draft.edits[name].terms.append(LowRank(lora.a, lora.b, lora.magnitude, scale, turned))
    if lora.bias:
        add_bias(draft, lora.module, lora.bias, scale)


def _in_defined_order(draft: Draft, names: list[str]) -> list[str]:
    if len(names) == 1:
        return names
    by_leaf = {name.rpartition(".")[2]: name for name in names}
    if not by_leaf.keys() <= set(_DEFINED_ORDER):
        raise draft.misfit(
            f"nothing tells which of its factors belong to which of {', '.join(sorted(names))}", WITH_PEFT
        )
    return [by_leaf[leaf] for leaf in _DEFINED_ORDER if leaf in by_leaf]


def _experts(draft: Draft, name: str) -> Experts | None:
    """None unless the parameter is a stack of experts."""
    model = draft.model
    if stored := draft.lookup(name):
        shape = model.shapes.get(stored, ())
        if len(shape) != 3:
            return None
        stacking = model.stacking(stored)
        return Experts([[stored]], shape[0], shape[1:], True, bool(stacking and stacking.is_transposed))
    for templates in _names_apart(draft, name):
        matrices = list[list[str]]()
        while True:
            found = [draft.lookup(template.replace("*", str(len(matrices)))) for template in templates]
            if not all(found):
                break
            matrices.append(list(filter(None, found)))
        if matrices:
            shapes = [model.shapes[each] for each in matrices[0]]
            return Experts(matrices, len(matrices), (sum(shape[0] for shape in shapes), *shapes[0][1:]), False)
    return None


def _names_apart(draft: Draft, name: str) -> list[list[str]]:
    """The ways in which files may name one expert's share of a stack, with a star for its number."""
    ways = []
    for instance in draft.names.instances(name):
        if any("*" in form.name for form in instance.rule.saved):
            ways.append([instance.filled(form.name) for form in instance.rule.saved])
    module, _, leaf = name.rpartition(".")
    if leaf in STACKS:
        ways.append([f"{module}.*.{projection}.weight" for projection in STACKS[leaf]])
        ways.append([f"{module}.*.{NUMBERED[projection]}.weight" for projection in STACKS[leaf]])
    return ways


def _shown_direction(draft: Draft, name: str, lora: Lora, experts: Experts) -> bool | None:
    """Whether A takes the experts' inputs and B gives their outputs. None if the matrices are square."""
    product = (*lora.b.shape[:1], *lora.a.shape[1:])
    if experts.shape not in (product, product[::-1]):
        raise draft.misfit(f"its LoRA for {name} is {list(product)}, and each expert's matrix is {list(experts.shape)}")
    if product == product[::-1]:
        return None
    return (product == experts.shape) != experts.is_transposed


def _usual_direction(draft: Draft, name: str) -> bool:
    """The same, from the version of PEFT that saved the adapter."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(draft.adapter.config.get("peft_version")))[:2]))
    model_type = draft.model.type
    if version >= _FIRST_TO_ORIENT_EXPERTS:
        return not model_type.startswith("llama4")  # its experts do not tell PEFT that they are transposed
    if model_type.startswith("qwen3_vl_moe"):  # versions of transformers hold them either way round
        raise draft.misfit(f"{name} is square, and nothing tells which way round its LoRA was trained", WITH_PEFT)
    stacking = draft.model.required_stacking
    return bool(stacking and stacking.is_transposed)


def _add_to_experts(draft: Draft, term: LowRank, experts: Experts) -> None:
    if experts.is_stack:
        draft.edits[experts.matrices[0][0]].terms.append(term)
        return
    is_interleaved = draft.model.required_stacking is Stacking.INTERLEAVED
    for expert, names in enumerate(experts.matrices):
        first = 0
        for place, name in enumerate(names):
            height = draft.model.shapes[name][0]
            rows = range(place, experts.shape[0], len(names)) if is_interleaved else range(first, first + height)
            draft.edits[name].terms.append(term._replace(expert=expert, rows=rows))
            first += height
