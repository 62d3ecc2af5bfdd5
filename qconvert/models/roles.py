"""The roles that a tensor can have, and the names that give them away."""

import re
from enum import Enum


class Role(Enum):
    """What a tensor is. The value is the reason that a dry run shows."""

    __hash__ = object.__hash__  # Enum's own runs in Python, and a plan hashes roles millions of times

    LINEAR = "linear layer"
    CONV1D = "Conv1D layer, stored [in, out]"
    STACKED_EXPERTS = "stacked experts"
    HEAD = "output head"
    TIED_HEAD = "output head, tied to the embedding"
    EMBEDDING = "embedding"
    ROUTER = "router"
    VISION = "vision or audio tower"
    DRAFT = "draft (MTP) layer"
    BUNDLED = "text encoder or autoencoder beside the denoiser"
    SENSITIVE = "small or sensitive projection"
    UNQUANTIZED_IN_ENGINE = "layer that an engine does not quantize"
    OUTER = "projection outside the repeated layers"
    UNKNOWN = "not known to be a linear layer"
    OTHER = "not a matrix of a linear layer"


BY_DEFAULT = frozenset({Role.LINEAR, Role.CONV1D, Role.STACKED_EXPERTS})  # what a scheme applies to
# Kept by default, but linear layers to a loader, so a rule that names them may quantize them.
OPTIONAL = frozenset(
    {
        Role.HEAD,
        Role.VISION,
        Role.DRAFT,
        Role.BUNDLED,
        Role.SENSITIVE,
        Role.UNQUANTIZED_IN_ENGINE,
        Role.OUTER,
        Role.UNKNOWN,
    }
)
# What a config must exclude by name when it stays dense.
LINEAR_TO_LOADERS = OPTIONAL | {Role.LINEAR, Role.CONV1D, Role.TIED_HEAD, Role.ROUTER}


def _last(*names: str) -> re.Pattern[str]:
    """Returns a pattern for a module whose last name is one of these."""
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})$")


def _within(*names: str) -> re.Pattern[str]:
    """Returns a pattern for a module that has one of these names, or lies inside one that has."""
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?=\.|$)")


NORM = _last(r"\w*[nN]orm\w*", r"ln(?:_\w+|\d*)")
EMBEDDING = _last(
    r"(?!\w*(?:proj|dense|linear|mapping|transformation|unembed|embed_out|patch_embed))\w*[eE]mb\w*(?:\.(?:shard_)?\d+)?",
    "wte",
    "wpe",
    "shared",
    r"\w*codebook",
    r"\w*_tokens?",
    r"\w*_table",
    r"\w*relative_attention_bias",
    r"\w*relative_bias",
    "bias_values",
    "pe_k",
    "reference_points",
    "query_feat",
    "queries_features",
)
# What projects onto the vocabulary, and so may be tied to the embedding.
LM_HEAD = re.compile(
    r"(?:^|\.)(?:\w*lm_head(?:s\.\d+|\.decoder|\.out_proj)?|embed_out|unembed|output_layer|shared_head\.head"
    r"|predictions\.decoder|vocab_projector|output_projection)$|^(?:output|head|proj_out)$"
)
TASK_HEAD = _within("classifier", "score", "qa_outputs", r"\w*_head", "head", "cls")
ROUTER = _within("gate", r"\w*router", "shared_expert_gate", "gate_weight")
DRAFT = _within(r"mtp\w*", r"nextn\w*")
TOWER = _within(
    r"\w*vis(?:ion|ual)\w*",
    "vit",
    "vpm",
    "apm",
    "sam_model",
    r"(?:image|video|audio|speech|sound)_(?:tower|embed)",
    r"(?:image|audio|speech|sound)_(?:encoder|model|adapter)",
    r"embed_audio",
    "perception",
    "codec_model",
    "vqmodel",
    r"\w*tokenizer\w*",
    r"\w*projector",
    "connector",
    r"\w*aligner",
    r"\w*resampler\w*",
    r"\w*merger\w*",
    "qformer",
    "^mlp1",
    "^vte",
)
BUNDLED = re.compile(r"^(?:first_stage_model|cond_stage_model|conditioner|text_encoders?|vae)(?=\.)")
SENSITIVE = _within(
    # A recurrence's step and decay.
    "dt_proj",
    "x_proj",
    "in_proj_a",
    "in_proj_b",
    "in_proj_ba",
    r"[if]gate_preact",
    # Sparse attention picks tokens by these.
    r"indexer\.wk",
    "weights_proj",
    "compressor",
    # These mix residual streams.
    r"input_mix_weight_\w+",
    "block_inject_weight",
    "altup",
    "controllers",
    # Adapters.
    r"lora_(?:[AB]|up|down)",
    r"\w*adapter_list",
    # A norm's gains and shifts. DBRX's norm holds its attention.
    r"(?<=\.)(?!norm_attn_norm)\w*norm\w*",
    # Other gains and shifts.
    r"\w*modulation\w*",
    r"(?:img|txt)_mod",
    "time_emb_proj",
    "emb_layers",
)
CONV1D = _last("c_attn", "q_attn", "c_proj", "c_fc")
# In an architecture that we do not know, only these names pass for linear layers.
PROJECTION = _last(
    r"\w*(?:proj|linear|dense|qkv)\w*",
    r"fc\w*",
    r"\w+_fc\d?",
    r"w[\d_]+",
    r"[wW]?[qkvo]",
    r"w(?:q|kv|o)_[ab]\w*",
    "wkv",
    r"[wW]i(?:_\d)?",
    r"to_\w+(?:\.0)?",
    "query",
    "key",
    "value",
    "query_key_value",
    "c_attn",
    "W_pack",
    "layer",
    "up",
    "down",
)
# Names by which a file with no config shows that it holds a diffusion model.
DENOISER = _within(
    "diffusion_model",
    "double_blocks",
    "joint_blocks",
    "input_blocks",
    "t_embedder",
    r"time(?:step|_text|_guidance)?_embed\w*",
    "time_in",
    "adaln_single",
)
