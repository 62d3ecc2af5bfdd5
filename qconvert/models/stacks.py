"""Experts that are stored together in one tensor, and which way round they lie."""

import re
from collections.abc import Mapping
from enum import Enum

# A stack's last name, and the per-expert projections that it holds.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# The stack of gate and up projections, and its down projections: the usual pair, Granite's and JetMoE's, and Aria's.
_PAIRS = (
    (".gate_up_proj", ".down_proj"),
    (".input_linear.weight", ".output_linear.weight"),
    (".fc1.weight", ".fc2.weight"),
)
# Stacks that have no agreed names apart: those just above and Inkling's; and Step's.
_OTHER_STACKS = re.compile(
    r"(?:\.(?:in|out)put_linear\.weight|experts\.(?:fc\d\.weight|\w+_proj|\w*w\d+(?:_weight)?)|moe\.\w+_proj\.weight)$"
)
# Step's experts have a stack for each projection. Apart, loaders take them as `moe.experts.N.gate_proj`.
SEPARATE_STACK = re.compile(r"(.*\bmoe)\.((?:gate|up|down)_proj)\.weight")
# So have those that mlx-lm saves.
MLX_STACK = re.compile(r"(.*?)\.(?:switch_mlp|experts|experts\.switch_glu)\.((?:gate|up|down)_proj)\.weight")
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral's names for an expert's projections
_FLATTENED = (".experts.mlp.w1", ".experts.mlp.v1", ".experts.mlp.w2")  # DBRX's, with the experts' rows end to end


class Stacking(Enum):
    PLAIN = "plain"  # [experts, outputs, inputs], the gate's rows first
    TRANSPOSED = "transposed"  # [experts, inputs, outputs]
    INTERLEAVED = "interleaved"  # transposed, with the gate's and the up projection's outputs alternating
    SEPARATE = "separate"  # plain, with a stack for each projection

    @property
    def is_transposed(self) -> bool:
        return self in (Stacking.TRANSPOSED, Stacking.INTERLEAVED)


def stacking_named(name: str) -> Stacking | None:
    return next((stacking for stacking in Stacking if stacking.value == name), None)


def separate_stack(name: str) -> re.Match[str] | None:
    """For the name of a stack of one projection: the module that holds the experts, and the projection."""
    return SEPARATE_STACK.fullmatch(name) or MLX_STACK.fullmatch(name)


def is_stack(name: str, shape: tuple[int, ...]) -> bool:
    if len(shape) == 2:
        return name.endswith(_FLATTENED)
    return len(shape) == 3 and (
        name.rpartition(".")[2] in STACKS or bool(_OTHER_STACKS.search(name) or separate_stack(name))
    )


def stacking_of(
    name: str, shapes: Mapping[str, tuple[int, ...]], usual: Stacking | None, hidden_size: int | None
) -> Stacking | None:
    """The two stacks of a layer fit each other only one way round, even if one of them is square."""
    if separate := SEPARATE_STACK.fullmatch(name):
        gate = shapes.get(f"{separate[1]}.gate_proj.weight", ())
        is_shown = len(gate) == 3 and gate[1] != gate[2] == hidden_size
        return Stacking.SEPARATE if is_shown or (usual is Stacking.SEPARATE and len(gate) == 3) else None
    if MLX_STACK.fullmatch(name):
        return Stacking.SEPARATE if len(shapes.get(name, ())) == 3 else None
    for pair in _PAIRS:
        if name.endswith(pair):
            parent = name.removesuffix(pair[name.endswith(pair[1])])
            gate_up, down = (shapes.get(parent + last, ()) for last in pair)
            if len(gate_up) != 3 or len(down) != 3:
                return None
            if gate_up == (down[0], 2 * down[2], down[1]):
                return Stacking.PLAIN
            if gate_up == (down[0], down[2], 2 * down[1]):
                interleaved = usual is Stacking.INTERLEAVED or f"{parent}.gate_up_proj_bias" in shapes
                return Stacking.INTERLEAVED if interleaved else Stacking.TRANSPOSED
    return None


def experts_in_stack(stack: str) -> str:
    """The name of the list of experts that it holds a part of, which is equal for the stacks of one layer."""
    separate = separate_stack(stack)
    return f"{separate[1]}.experts" if separate else stack.rpartition(".")[0]
