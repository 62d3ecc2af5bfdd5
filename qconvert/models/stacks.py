"""Experts that are stored together in one tensor, and which way round they lie."""

import re
from collections.abc import Mapping
from enum import Enum

# A stack's last name, and the per-expert projections that it holds.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
GATE_AND_UP, DOWN = STACKS.values()
# How the names of a layer's two stacks end: the one that takes the layer's inputs, and the one that gives its outputs.
_USUAL_PAIR = (".gate_up_proj", ".down_proj")
_GRANITE_PAIR = (".input_linear.weight", ".output_linear.weight")  # JetMoE's too
_ARIA_PAIR = (".fc1.weight", ".fc2.weight")
_INKLING_PAIR = ("w13_weight", "w2_weight")
_UP_PAIR = (".up_proj", ".down_proj")
_GATE_PAIR = (".gate_proj", ".down_proj")
_OTHER_STACKS = re.compile(
    r"(?:\.(?:in|out)put_linear\.weight|\.(?:gate|up)_proj|experts\.(?:fc\d\.weight|\w+_proj|\w*w\d+(?:_weight)?))$"
    r"|moe\.\w+_proj\.weight$"
)
# Step's experts have a stack for each projection. Apart, loaders take them as `moe.experts.N.gate_proj`.
SEPARATE_STACK = re.compile(r"(.*\bmoe)\.((?:gate|up|down)_proj)\.weight")
# So have those that mlx-lm saves, usually under `switch_mlp`.
SWITCH_STACK = re.compile(r"(.*?)\.(?:switch_mlp|experts|experts\.switch_glu)\.((?:gate|up|down)_proj)\.weight")
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral's names for an expert's projections
_DBRX_PROJECTIONS = ("w1", "v1", "w2")
_FLATTENED = tuple(f".experts.mlp.{projection}" for projection in _DBRX_PROJECTIONS)

# Model types whose loaders take quantized experts only as stacks, with a weight's usual tensors under the stack's name.
KEPT_STACKED = frozenset({"jetmoe", "zaya"})


class Stacking(Enum):
    """How a layer's stacks lie, and what they are called."""

    PLAIN = "plain"  # [experts, outputs, inputs], the gate's rows first
    TRANSPOSED = "transposed"  # [experts, inputs, outputs]
    INTERLEAVED = "interleaved"  # transposed, with the gate's and the up projection's outputs alternating
    SEPARATE = "separate"  # plain, with a stack for each projection
    GRANITE = "granite"  # plain, as `input_linear` and `output_linear`
    ARIA = "aria"  # transposed, as `fc1` and `fc2`
    FLATTENED = "flattened"  # DBRX's: [experts × inner width, hidden size] for each projection, the last one too

    @property
    def is_transposed(self) -> bool:
        """Whether each expert's matrix lies [inputs, outputs]."""
        return self in (Stacking.TRANSPOSED, Stacking.INTERLEAVED, Stacking.ARIA)

    def stacks_of(self, experts: str) -> dict[str, tuple[str, ...]]:
        """Returns the names of the stacks that hold this list of experts, each with the projections that are in it."""
        block = experts.removesuffix("experts")
        if self is Stacking.SEPARATE:
            return {f"{block}{projection}.weight": (projection,) for projection in (*GATE_AND_UP, *DOWN)}
        if self is Stacking.FLATTENED:
            return {f"{experts}.mlp.{projection}": (projection,) for projection in _DBRX_PROJECTIONS}
        if self is Stacking.GRANITE:
            return {f"{block}input_linear.weight": GATE_AND_UP, f"{block}output_linear.weight": DOWN}
        first, last = _ARIA_PAIR if self is Stacking.ARIA else _USUAL_PAIR
        return {experts + first: GATE_AND_UP, experts + last: DOWN}


# transformers runs torchao's quantized stacks only where their rows are outputs.
RUN_WITH_TORCHAO = (Stacking.PLAIN, Stacking.GRANITE)


def stacking_named(name: str) -> Stacking | None:
    """Returns the stacking that has this value, or None for any other text."""
    return next((stacking for stacking in Stacking if stacking.value == name), None)


def separate_stack(name: str) -> re.Match[str] | None:
    """Matches the name of a stack of one projection. The groups are the experts' parent module and the projection."""
    return SEPARATE_STACK.fullmatch(name) or SWITCH_STACK.fullmatch(name)


def is_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor holds several experts."""
    if len(shape) == 2:
        return name.endswith(_FLATTENED)
    if len(shape) != 3:
        return False
    return name.rpartition(".")[2] in STACKS or bool(_OTHER_STACKS.search(name) or separate_stack(name))


def stack_held_by(module: str, model_type: str) -> str | None:
    """Returns the dense name of the stack that a quantized module with three axes stands for, if any."""
    if module.endswith(("input_linear", "output_linear")):
        return f"{module}.weight"
    return module if model_type in KEPT_STACKED and is_stack(module, (1, 1, 1)) else None


def stacking_of(
    name: str, shapes: Mapping[str, tuple[int, ...]], usual: Stacking | None, hidden_size: int | None
) -> Stacking | None:
    """Returns how a stack lies, or None if nothing settles it. `usual` is the architecture's stacking, if it has one.

    The two stacks of a layer fit each other only one way round, even if one of them is square.
    """
    separate = SEPARATE_STACK.fullmatch(name)
    if separate:
        gate = shapes.get(f"{separate[1]}.gate_proj.weight", ())
        if len(gate) != 3:
            return None
        _, rows, columns = gate
        is_shown = columns == hidden_size and rows != columns
        return Stacking.SEPARATE if is_shown or usual is Stacking.SEPARATE else None
    if name.endswith(_FLATTENED):
        return Stacking.FLATTENED if len(shapes.get(name, ())) == 2 else None
    if SWITCH_STACK.fullmatch(name):
        return Stacking.SEPARATE if len(shapes.get(name, ())) == 3 else None
    for pair in (_USUAL_PAIR, _GRANITE_PAIR, _ARIA_PAIR, _INKLING_PAIR, _UP_PAIR, _GATE_PAIR):
        first_ending, last_ending = pair
        if not name.endswith(pair):
            continue
        parent = name.removesuffix(first_ending if name.endswith(first_ending) else last_ending)
        first = shapes.get(parent + first_ending, ())
        last = shapes.get(parent + last_ending, ())
        if len(first) == len(last) == 3:
            is_interleaved = usual is Stacking.INTERLEAVED or f"{parent}.gate_up_proj_bias" in shapes
            return _stacking_of_pair(pair, first, last, is_interleaved, hidden_size)
    return None


def _stacking_of_pair(
    pair: tuple[str, str], first: tuple[int, ...], last: tuple[int, ...], is_interleaved: bool, hidden_size: int | None
) -> Stacking | None:
    """Returns the stacking under which the shapes of a layer's first and last stacks fit each other."""
    experts, height, width = last
    if first == (experts, 2 * width, height):
        return Stacking.GRANITE if pair == _GRANITE_PAIR else Stacking.PLAIN
    if first == (experts, width, 2 * height):
        if is_interleaved:
            return Stacking.INTERLEAVED
        return Stacking.ARIA if pair == _ARIA_PAIR else Stacking.TRANSPOSED
    if first != (experts, width, height):
        return None
    # With no gate, each stack has the other's shape turned. JetMoE's attention has such stacks, and Ergo.
    if pair == _GRANITE_PAIR:
        return Stacking.PLAIN
    if height == width:
        return None
    if hidden_size == height:
        return Stacking.PLAIN
    return Stacking.TRANSPOSED if hidden_size == width else None


def experts_in_stack(stack: str) -> str:
    """Returns the name of the list of experts that a stack holds a part of. It is equal for a layer's stacks."""
    separate = separate_stack(stack)
    if separate:
        return f"{separate[1]}.experts"
    parent = stack.removesuffix(".weight").rpartition(".")[0]
    if stack.endswith(_FLATTENED):
        return parent.removesuffix(".mlp")
    if stack.endswith(_GRANITE_PAIR) and not parent.endswith(".experts"):
        return f"{parent}.experts"
    return parent


def projections_in(stack: str, shapes: Mapping[str, tuple[int, ...]], stacking: Stacking) -> tuple[str, ...]:
    """Returns the projections that each expert has in a stack, or none if loaders have no names for them apart."""
    separate = separate_stack(stack)
    if separate:
        return (separate[2],)
    stacks = stacking.stacks_of(experts_in_stack(stack))
    return stacks.get(stack, ()) if stacks.keys() <= shapes.keys() else ()
