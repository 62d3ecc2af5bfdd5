"""What feeds each linear layer, by architecture: a norm, or other linear layers behind a norm.

A norm's output has about the same size in every column until its gain is applied, so the gains, and the rows of the
layers that follow them, tell which columns carry large values without running the model.
"""

from collections.abc import Mapping
from typing import NamedTuple

from qconvert.models.model import Model
from qconvert.models.names import in_any_expert, layer_in


class Inlet(NamedTuple):
    """Where a kind of layer gets its inputs from, in any block."""

    norm: str  # within the block
    feeders: tuple[str, ...] = ()  # siblings whose outputs, multiplied together, are the layer's inputs


class Wiring(NamedTuple):
    """Where one layer gets its inputs from, by full names."""

    norm: str  # the name of the gain's tensor
    gain_offset: float  # what the model adds to the stored gain
    feeders: tuple[str, ...]  # modules


Block = Mapping[str, Inlet]  # by a layer's name within its block, with a star for an expert's number


def _attention(name: str, norm: str, output: str = "o_proj") -> Block:
    """Returns the inlets of an attention module."""
    # Fused projections and latent attention's first ones are fed by the norm too; what follows them is left alone.
    firsts = ("q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "q_a_proj", "kv_a_proj_with_mqa")
    block = {f"{name}.{leaf}": Inlet(norm) for leaf in firsts}
    block[f"{name}.{output}"] = Inlet(norm, ("v_proj",))
    block[f"{name}.q_b_proj"] = Inlet(f"{name}.q_a_layernorm")
    block[f"{name}.kv_b_proj"] = Inlet(f"{name}.kv_a_layernorm")
    return block


def _gated(norm: str) -> Block:
    """Returns the inlets of a gated MLP and of its experts, under all the names that they go by."""
    holders = []
    for mlp in ("mlp", "feed_forward", "block_sparse_moe"):
        holders.append(mlp)
        for experts in ("experts", "experts.*", "switch_mlp", "shared_expert", "shared_experts", "shared_experts.*"):
            holders.append(f"{mlp}.{experts}")
    block = {"shared_mlp.input_linear": Inlet(norm)}  # Granite's
    for holder in holders:
        for gate, up, down in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
            block |= {f"{holder}.{leaf}": Inlet(norm) for leaf in (gate, up, "gate_up_proj")}
            block[f"{holder}.{down}"] = Inlet(norm, (gate, up))
    return block


def _plain(norm: str, up: str, down: str) -> Block:
    """Returns the inlets of an MLP that has no gate."""
    return {up: Inlet(norm), down: Inlet(norm, (up.rpartition(".")[2],))}


_FIRST = "input_layernorm"
_SECOND = "post_attention_layernorm"
_ATTENTION = _attention("self_attn", _FIRST)
_LLAMA = {**_ATTENTION, **_gated(_SECOND)}
# Here `post_attention_layernorm` is what its name says, and the MLP has a norm of its own.
_SANDWICH = {**_ATTENTION, **_gated("pre_feedforward_layernorm")}
_HYBRID = {**_LLAMA, **{f"linear_attn.in_proj_{part}": Inlet(_FIRST) for part in ("qkvz", "qkv", "z")}}

# Blocks, what to add to a stored gain, and model types. Models that normalise after a layer (OLMo 2, EXAONE 4, BERT)
# use the same names for other things, so an architecture that is not listed gets nothing.
_FAMILIES: tuple[tuple[Block, float, str], ...] = (
    (
        _LLAMA,
        0.0,
        "llama llama4_text mistral ministral ministral3 mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen2_vl qwen2_vl_text"
        " qwen2_5_vl qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text smollm3 granite helium seed_oss stablelm phi3"
        " olmoe deepseek_v2 deepseek_v3 deepseek_v32 glm glm4 glm4_moe ernie4_5 ernie4_5_moe minimax_m2 gpt_oss"
        " granitemoe granitemoeshared granitemoehybrid granitemoe_swa aria_text",
    ),
    (_LLAMA, 1.0, "gemma"),
    (_HYBRID, 1.0, "qwen3_next qwen3_5_text qwen3_5_moe_text"),
    (_SANDWICH, 1.0, "gemma2 gemma3_text"),
    ({**_ATTENTION, **_gated(_FIRST)}, 0.0, "cohere cohere2"),  # one norm feeds attention and the MLP side by side
    ({**_ATTENTION, **_plain(_SECOND, "mlp.up_proj", "mlp.down_proj")}, 1.0, "nemotron"),
    ({**_ATTENTION, **_plain(_SECOND, "mlp.c_fc", "mlp.c_proj")}, 0.0, "starcoder2"),
    ({**_attention("self_attn", _FIRST, "dense"), **_plain(_FIRST, "mlp.fc1", "mlp.fc2")}, 0.0, "phi"),
    ({**_attention("attention", _FIRST), **_plain(_SECOND, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")}, 0.0, "gpt_neox"),
    ({"attn.c_attn": Inlet("ln_1"), **_plain("ln_2", "mlp.c_fc", "mlp.c_proj")}, 0.0, "gpt2 gpt_bigcode"),
)


def _by_model_type() -> dict[str, tuple[Block, float]]:
    table = {}
    for block, gain_offset, model_types in _FAMILIES:
        for model_type in model_types.split():
            table[model_type] = block, gain_offset
    return table


ARCHITECTURES = _by_model_type()

# Rescaling is checked for these too. The scale search has not been measured on them, and does not use them.
_OPT = {**_attention("self_attn", "self_attn_layer_norm", "out_proj"), "fc1": Inlet("final_layer_norm")}
_BLOOM = {**_attention("self_attention", _FIRST), "mlp.dense_h_to_4h": Inlet(_SECOND)}
RESCALED = ARCHITECTURES | {"opt": (_OPT, 0.0), "whisper": (_OPT, 0.0), "bloom": (_BLOOM, 0.0)}
# Layers that stay dense as a rule, and take the same input as their holder's first projections.
_GATES = ("gate", "router", "shared_expert_gate", "in_proj_ba", "in_proj_b", "in_proj_a")


def wiring(model: Model, module: str, table: Mapping[str, tuple[Block, float]] = ARCHITECTURES) -> Wiring | None:
    """Returns what feeds a layer, if the table knows. The caller checks that the tensors exist, and their shapes."""
    architecture = table.get(_language_type(model))
    layer = layer_in(module)
    if architecture is None or layer is None:
        return None
    block, gain_offset = architecture
    inlet = block.get(in_any_expert(layer.inner))
    if inlet is None:
        return None
    parent = module.rpartition(".")[0]
    feeders = tuple(f"{parent}.{leaf}" for leaf in inlet.feeders)
    return Wiring(f"{layer.prefix}{inlet.norm}.weight", gain_offset, feeders)


def _language_type(model: Model) -> str:
    """Returns the model type of the language model, which in a multimodal model is not that of the whole."""
    text_config = model.config.get("text_config")
    return str(text_config.get("model_type")) if isinstance(text_config, dict) else model.type


def final_norm(model: Model) -> tuple[str, float]:
    """Returns the name of the gain before the head, or "" if it is unknown, and what the model adds to that gain."""
    architecture = ARCHITECTURES.get(_language_type(model))
    if architecture is None:
        return "", 0.0
    _, gain_offset = architecture
    parents = {name.rsplit(".", 2)[0] for name in model.embeddings}
    for parent in sorted(parents):
        for norm in ("norm", "final_layer_norm", "ln_f"):
            name = f"{parent}.{norm}.weight"
            if name in model.shapes:
                return name, gain_offset
    return "", gain_offset


def rescalable(model: Model, module: str) -> Wiring | None:
    """Returns what can make up for a rescaling of a layer's columns: its norm, or one of its feeders if it has any."""
    config = model.config
    if config.get("do_layer_norm_before") is False or config.get("apply_residual_connection_post_layernorm"):
        return None  # the norm's output is the residual stream too
    parent, _, leaf = module.rpartition(".")
    if leaf in _GATES:
        inputs = wiring(model, f"{parent}.gate_proj", RESCALED) or wiring(model, f"{parent}.in_proj_z", RESCALED)
    else:
        inputs = wiring(model, module, RESCALED)
    if inputs is None or not inputs.feeders:
        return inputs
    # A factor passes through attention and through a gate's product, but not through an activation function.
    feeder = inputs.feeders[-1]
    if feeder.rpartition(".")[2] == "v_proj":
        return inputs._replace(feeders=(feeder, f"{parent}.qkv_proj"))
    if len(inputs.feeders) == 2:
        return inputs._replace(feeders=(feeder, f"{parent}.gate_up_proj"))
    return None
