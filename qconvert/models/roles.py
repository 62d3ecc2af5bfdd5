"""The roles that a tensor can have, and the names that give them away."""

import re
from enum import Enum


class Role(Enum):
    """The value is the reason that a dry run shows."""

    LINEAR = "linear layer"
    CONV1D = "Conv1D layer, stored [in, out]"
    STACKED_EXPERTS = "stacked experts"
    HEAD = "output head"
    TIED_HEAD = "output head, tied to the embedding"
    EMBEDDING = "embedding"
    ROUTER = "router"
    VISION = "vision or audio tower"
    DRAFT = "draft (MTP) layer"
    SENSITIVE = "small or sensitive projection"
    UNKNOWN = "not known to be a linear layer"
    OTHER = "not a matrix of a linear layer"


# Kept by default, but linear layers to a loader, so a rule that names them may quantize them.
OPTIONAL = frozenset({Role.HEAD, Role.VISION, Role.DRAFT, Role.SENSITIVE, Role.UNKNOWN})
# What a config must exclude by name when it stays dense.
LINEAR_TO_LOADERS = OPTIONAL | {Role.LINEAR, Role.CONV1D, Role.TIED_HEAD, Role.ROUTER}

# Searched for in a module's name; the first that is found decides.
NAMED_ROLES = tuple(
    (re.compile(pattern), role)
    for pattern, role in (
        (r"(?:norm|(?:^|\.)ln)[^.]*$", Role.OTHER),
        (r"(?:^|\.)(?:lm_head|embed_out|proj_out|output_layer|classifier|score)$|^(?:output|head)$", Role.HEAD),
        (r"emb[^.]*$|(?:^|\.)(?:wte|wpe|shared|relative_attention_bias)$", Role.EMBEDDING),
        (r"(?:^|\.)(?:gate|router|shared_expert_gate)(?:\.|$)", Role.ROUTER),
        (r"(?:^|\.)mtp", Role.DRAFT),
        (r"(?:^|\.)(?:vis(?:ion|ual)|audio_tower|multi_modal_projector)", Role.VISION),
    )
)
