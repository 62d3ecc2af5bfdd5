"""Config values that make each architecture small, yet of a shape that GPU kernels take."""

from tools.tiny_models import SMALL


def _spread(keys_by_value):
    return {key: value for value, keys in keys_by_value.items() for key in keys.split()}


EXPERT_WIDTHS = (
    "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim moe_ffn_hidden_size"
)
SIZES = SMALL | _spread(
    {
        512: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"
        " dense_intermediate_size prefix_dense_intermediate_size block_ff_dim max_position_embeddings n_positions",
        256: f"{EXPERT_WIDTHS} text_hidden_size output_dim projector_hidden_size",
        128: "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size"
        " state_size index_head_dim o_lora_rank moe_latent_size",
        64: "mamba_head_dim mamba_d_head global_head_dim",
        8: "mamba_n_heads mamba_num_heads",
        4: "moe_num_experts linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads",
        2: "linear_num_key_heads moe_topk moe_k top_k_experts num_experts_per_token num_global_key_value_heads"
        " o_groups swa_num_key_value_heads",
        1: "n_groups mamba_n_groups num_dense_layers moe_layer_start_index",
        0: "num_nextn_predict_layers",
    }
)
TOWER_SIZES = SIZES | _spread(
    {
        128: "hidden_size embed_dim d_model intermediate_size encoder_ffn_dim hidden_dim",
        64: "head_dim global_head_dim position_embedding_size",
        2: "num_attention_heads num_heads num_key_value_heads encoder_attention_heads attention_heads",
    }
)


def is_tower(key):
    """Whether this section of a config describes a side part, and not the language model."""
    return any(word in key for word in ("vision", "visual", "audio", "encoder", "sound", "qformer", "vq", "vit_"))


def _each(types, settings):
    return dict.fromkeys(types.split(), settings)


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


# vLLM's attention kernels take only DeepSeek's own sizes of latent attention.
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
LATENT |= {"v_head_dim": 128}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
LFM = {"block_dim": 256, "conv_dim": 256, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
KDA = {"kda_layers": [1, 2], "full_attn_layers": [3], "head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4}
LLAMA4_TOWER = {"vision_output_dim": 256, "intermediate_size": 512, "projector_input_dim": 256}
# The last two layers read the keys and values of the first two.
SHARED_CACHE = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_CACHE |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
# By model type, wherever in a config it lies. Many are keys that released configs have and vLLM reads, but that
# transformers does not write.
SPECIAL = {
    **_each("deepseek_v2 youtu minicpm3", LATENT),
    **_each("deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa axk1", LATENT | ROUTING),
    **_each("qwen2_vl_text qwen2_5_vl_text qwen3_vl_text", _mrope(12, 10, 10)),
    **_each("glm4_moe glm4v_moe_text", {"head_dim": 64, "use_qk_norm": False}),
    **_each("bert roberta xlm-roberta", {"position_embedding_type": "absolute"}),
    **_each("lfm2 lfm2_moe", LFM),
    **_each("gemma4_text gemma4_unified_text", {"global_head_dim": 128, "num_experts": None, "top_k_experts": None}),
    **_each("qwen3_vl_vision qwen3_vl_moe_vision", {"deepstack_visual_indexes": [0]}),
    # Square experts would not show which way round their stacks lie.
    **_each("ergo inkling_text", {"moe_intermediate_size": 128}),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1, "qk_rope_head_dim": 64},
    "falcon": {"multi_query": False, "ffn_hidden_size": 1024},
    "falcon_h1": {"mamba_d_ssm": 512},
    "gemma3": {"mm_tokens_per_image": 4, "vision_config": {"vision_use_head": False}},
    "gemma3n_text": SHARED_CACHE
    | {"intermediate_size": 512, "activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 128},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision"}},
    "glm5_next_text": LATENT
    | ROUTING
    | {"qk_rope_head_dim": 0, "head_dim": 0, "mhc": True, "mla_use_nope": True}
    | {"qk_nope_head_dim": 256, "v_head_dim": 256, "indexer_rope_interleave": False},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gte": {"position_embedding_type": "rope"},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 256, "route_norm": True, "qk_norm": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": LATENT
    | {"mla_use_nope": True, "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"linear_attn_config": KDA},
    "llama4_text": {"moe_layers": [1], "interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "llama4_vision_model": LLAMA4_TOWER | {"projector_output_dim": 256},
    "longcat_flash": LATENT | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "lfm2_vl": {"vision_config": {"vision_use_head": False}},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "mistral3": {"tie_word_embeddings": False},
    "qwen2_vl": {"vision_config": {"hidden_size": 256}},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "hc_lowrank": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "qwen3_vl_moe_text": _mrope(12, 10, 10) | {"norm_topk_prob": True},
    "step3p5": {"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True, "moe_top_k": 2}
    | {"moe_num_experts": 4, "num_attention_groups": 2, "moe_intermediate_size": 512, "use_head_wise_attn_gate": True},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": {"decoder_start_token_id": 0},
    "whisper": {"max_source_positions": 16, "max_target_positions": 32, "begin_suppress_tokens": None},
    "zaya": {"num_experts_per_tok": 1},
}
