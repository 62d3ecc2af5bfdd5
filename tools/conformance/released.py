"""From what transformers saves to the form of the makers' own releases, where engines need that."""

import re

import torch

from tools.conformance.settings import KDA

NESTED_TOWERS = re.compile("clip_vision_model|siglip2?_vision_model")
DENSE_FIRST_LAYER = {r"0\.block_sparse_moe": "0.mlp"}
NAMES = {
    "DeepseekV4ForCausalLM": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    },
    "KimiLinearForCausalLM": DENSE_FIRST_LAYER,
    "KimiK3ForConditionalGeneration": DENSE_FIRST_LAYER | {"^": "language_model."},
    "params.json": {
        r"^model\.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        r"self_attn\.(\w)_proj": r"attention.w\1",
        **{rf"mlp\.{old}_proj": f"feed_forward.w{new}" for new, old in enumerate(("gate", "down", "up"), 1)},
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    },
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
# By model type, keys that releases have and SGLang reads, but that transformers does not write.
KEYS = {
    **{name: {"moe_layer_freq": 1} for name in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{name: {"deepstack_visual_indexes": []} for name in ("qwen3_5_vision", "qwen3_5_moe_vision")},
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax"},
    "qwen4_exp_text": {"full_attention_interval": 2},
    "deepseek_v4": {"compress_ratios": [128, 4, 128, 0], "rope_scaling": YARN},
    "exaone4": {"sliding_window_pattern": "LG"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "nemotron_h": {"mamba_n_groups": 1},
    "qwen2_vl_vision": {"in_chans": 3},
    "step3p5": {"moe_layers_enum": "1"},
}


def _mistral_native(tensors, config):
    keys = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "hidden_dim": "intermediate_size"}
    keys |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps"}
    keys |= {key: key for key in ("head_dim", "vocab_size", "max_position_embeddings")}
    return tensors, {ours: config[theirs] for ours, theirs in keys.items()}


def _step3p5(tensors, config):
    """Step 3.7's language model, alone."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(("vision", "vit"))}
    return kept, config["text_config"] | {"architectures": config["architectures"], "dtype": config["dtype"]}


def _kimi_k3(tensors, config):
    """Kimi Linear with latent experts, residual projections, full-rank gates and a vision tower."""
    shapes = {"model.output_attn_res_norm": (256,), "model.output_attn_res_proj": (1, 256)}
    for layer in range(3):
        own = {"self_attn.g_proj": (512, 256)}
        own |= {
            f"{part}_res_{last}": size
            for part in ("self_attention", "mlp")
            for last, size in (("norm", (256,)), ("proj", (1, 256)))
        }
        own |= {f"block_sparse_moe.routed_expert_{way}_proj": (256, 256) for way in ("down", "up") if layer}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
    block = {
        "norm0": (128,),
        "norm1": (128,),
        "wqkv": (384, 128),
        **dict.fromkeys(("wo", "mlp.fc0", "mlp.fc1"), (128, 128)),
    }
    shapes |= {f"vision_tower.encoder.blocks.0.{name}": shape for name, shape in block.items()}
    shapes |= {"vision_tower.patch_embed.proj": (128, 3, 14, 14), "vision_tower.patch_embed.pos_emb": (4, 4, 128)}
    shapes |= {"vision_tower.encoder.final_layernorm": (128,), "mm_projector.post_norm": (256,)}
    shapes |= {"mm_projector.proj.0": (512, 512), "mm_projector.proj.2": (256, 512)}
    tensors = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.g_[ab]_proj", name)}
    tensors |= {f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    text = config | {"attn_res_block_size": 2, "routed_expert_hidden_size": 256, "mla_use_output_gate": True}
    text["linear_attn_config"] = KDA | {"use_full_rank_gate": True}
    vision = dict.fromkeys(("vt_hidden_size", "vt_intermediate_size", "qkv_hidden_size"), 128)
    vision |= {
        "vt_num_attention_heads": 2,
        "vt_num_hidden_layers": 1,
        "init_pos_emb_height": 4,
        "init_pos_emb_width": 4,
    }
    top = {"model_type": "kimi_k3", "architectures": text.pop("architectures"), "dtype": config["dtype"]}
    return tensors, top | {"text_config": text, "vision_config": vision}


def _experts_transposed(tensors, config):
    return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}, config


REWRITES = {
    "DeepseekV4ForCausalLM": lambda tensors, config: (
        tensors,
        config | {"num_hash_layers": 1, "topk_method": "noaux_tc"},
    ),
    "params.json": _mistral_native,
    "Step3p5ForCausalLM": _step3p5,
    "KimiK3ForConditionalGeneration": _kimi_k3,
    "Qwen3VLMoeForConditionalGeneration": _experts_transposed,
}


def _with_released_keys(section):
    inner = {key: _with_released_keys(value) for key, value in section.items() if isinstance(value, dict)}
    return section | inner | KEYS.get(section.get("model_type"), {})


def as_released(name, tensors, config):
    architecture = name.partition("+")[0]
    nested = {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
    for old, new in (NAMES.get(architecture, {}) | (nested if NESTED_TOWERS.search(str(config)) else {})).items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    config = _with_released_keys(config) | {"architectures": [architecture]}
    return REWRITES[architecture](tensors, config) if architecture in REWRITES else (tensors, config)
