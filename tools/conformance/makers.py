"""Small configs for the classes that vLLM runs by its own code, and that transformers lacks or stores otherwise.

The keys are those that vLLM reads. `derived_config.py` adds the usual sizes, and `derived_tensors.py` the tensors.
"""

from pathlib import Path

from tools.conformance.settings import KDA, LATENT, ROUTING

TEXT_CLASSES = Path(__file__).parents[2] / "fixtures" / "engines" / "vllm-text-generation.json"
DRAFT = "+draft"  # after the name of a source that has draft layers

BASIC = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "pad_token_id": 0,
    "max_position_embeddings": 512,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
# Given to a config only once vLLM has asked for it in vain, as the sizes of `settings.py` are.
ON_DEMAND = ROPE | {
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layernorm_epsilon", "norm_eps"), 1e-6),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "use_qkv_bias", "bias", "qkv_bias"), False),
    **dict.fromkeys(("n_group", "topk_group", "moe_layer_freq", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_shared_experts", "n_shared_experts"), 1),
    **dict.fromkeys(("embedding_dropout", "attention_dropout", "dropout", "drop_path_rate"), 0.0),
    **dict.fromkeys(("conv_kernel", "linear_conv_kernel_dim", "sconv_kernel_size"), 4),
    **dict.fromkeys(("router_scaling_factor", "scale_depth", "scale_emb", "initializer_factor"), 1.0),
    **dict.fromkeys(("spatial_merge_size", "temporal_patch_size"), 2),
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "layer_norm_epsilon": 1e-6,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "rope_theta": 1e4,
    "sliding_window": 128,
    "num_channels": 3,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_shared_experts": 1}
DEEPSEEK = EXPERTS | LATENT | ROUTING | {"q_lora_rank": 128, "moe_layer_freq": 1}
LING = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "first_k_dense_replace": 1}
LING |= {"hidden_act": "silu", "norm_topk_prob": True, "num_shared_experts": 1, "output_router_logits": False}


def typed(model_type, *settings, **more):
    """Returns a config, or a section of one, from its model type and its settings."""
    config = {"model_type": model_type}
    for each in (*settings, more):
        config |= each
    return config


def named(class_name):
    return {"architectures": [class_name]}


SPARSE = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
HYBRID_LING = typed("bailing_hybrid", LING, LATENT, q_lora_rank=128, layer_group_size=2, head_dim=128)
LING_V3 = HYBRID_LING | {"no_kda_lora": True, "gated_attention_proj_granularity_type": "head_wise"}
CHATGLM = typed("chatglm", original_rope=True, padded_vocab_size=512, kv_channels=64, multi_query_attention=True)
CHATGLM |= {"multi_query_group_num": 2, "add_qkv_bias": True}
NAS_BLOCK = {"attention": {"no_op": False, "n_heads_in_group": 2}, "ffn": {"no_op": False, "ffn_mult": 3.0}}
MIMO_V2 = EXPERTS | ROUTING | {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "n_shared_experts": None}
MIMO_V2 |= {"sliding_window_size": 128, "add_swa_attention_sink_bias": True, "partial_rotary_factor": 0.334}
MIMO_V2 |= {"head_dim": 192, "swa_head_dim": 192, "v_head_dim": 128, "swa_v_head_dim": 128}
MIMO_V2 |= {"swa_num_key_value_heads": 4}
MIMO_TOWER = {"use_sink": True, "num_key_value_heads": 2, "fullatt_block_indexes": [0], "vit_window_attn_types": [-1]}
MIMO_TOWER |= {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
DEEPSEEK_V4 = EXPERTS | SPARSE | {"head_dim": 512, "num_key_value_heads": 1, "qk_rope_head_dim": 64, "o_groups": 2}
DEEPSEEK_V4 |= {"hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "compress_rope_theta": 1.6e5}
DEEPSEEK_V4 |= {"topk_method": "noaux_tc", "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0}
DEEPSEEK_TOWER = {"vision_n_layers": 1, "vision_dim": 128, "vision_n_heads": 2, "vision_inter_dim": 128}
DEEPSEEK_TOWER |= {"vision_patch_size": 14, "vision_rope_theta": 1e4, "vision_downsample_ratio": 2}
HY_V4 = LATENT | SPARSE | {"qk_nope_head_dim": 192, "v_head_dim": 256}
INKLING = dict.fromkeys(("use_embed_norm", "use_gate_bias", "use_global_scale", "norm_after_topk"), True)
INKLING |= {"q_bias": False, "o_bias": False, "final_logit_softcapping": None, "gate_activation": "sigmoid"}
INKLING |= {"local_layer_ids": [0]}
STEP = {"num_attention_groups": 2, "moe_layers_enum": "1", "moe_top_k": 2, "head_dim": 128}
STEP3 = typed("step3_text", STEP, num_attention_groups=1, share_q_dim=128)
MAMBA = {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mamba_hidden_act": "silu", "use_conv_bias": True}
MAMBA |= {"mlp_hidden_act": "relu2", "moe_shared_expert_intermediate_size": 256, **EXPERTS}
KIMI_LINEAR = typed("kimi_linear", num_hidden_layers=3, q_lora_rank=128, num_experts=8, attn_res_block_size=2)
KIMI_LINEAR |= {"routed_expert_hidden_size": 256, "mla_use_output_gate": True}
KIMI_LINEAR |= {"linear_attn_config": KDA | {"use_full_rank_gate": True}}
KIMI_TOWER = {"vt_hidden_size": 128, "vt_intermediate_size": 128, "vt_num_attention_heads": 2, "mm_hidden_size": 128}
KIMI_TOWER |= {"text_hidden_size": 256}
KIMI_TOWER |= {"vt_num_hidden_layers": 1, "init_pos_emb_height": 4, "init_pos_emb_width": 4, "qkv_hidden_size": 128}
INDEXER = {"use_sparse_attention": True, "sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 16}
INDEXER |= {"sparse_disable_index_value": [0, 1]}
MINIMAX_M3 = {"head_dim": 128, "moe_layer_freq": [0, 1], "index_n_heads": 2, "scoring_func": "sigmoid"}
MINIMAX_M3 |= {"sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_num_index_heads": 2} | INDEXER}
MINIMAX_M3 |= {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "n_shared_experts": 1}
MINIMAX_M3 |= {
    "rms_norm_eps": 1e-6,
    "routed_scaling_factor": 2.0,
    "rope_theta": 1e4,
    "rotary_dim": 64,
    "use_qk_norm": True,
}
MINIMAX_M3 |= {"use_routing_bias": True, "use_gemma_norm": True, "qk_norm_type": "per_head"}
MINIMAX_TOWER = {"num_channels": 3, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "position_embedding_type": "rope"}
MINIMAX_TOWER |= {"rope_mode": "3d", "rope_theta": 1e4, "vision_segment_max_frames": 4}
MINIMAX_TOWER |= {"img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2}}
QWEN3_MOE = typed("qwen3_moe")

# Language models, by the class that their releases name.
CONFIGS = {
    "AliceAIForCausalLM": typed(
        "alice_ai",
        LING,
        kda_allow_negative_eigenvalues=False,
        router_score_function="sigmoid",
        router_bias_correction=True,
        block_attn_res_block_size=2,
        linear_num_key_heads=4,
        layer_types=["linear_attention", "full_attention"],
    ),
    "BailingMoeForCausalLM": typed("bailing_moe", LING),
    "BailingMoeV2ForCausalLM": typed("bailing_moe", LING, use_qk_norm=True),
    "BailingMoeV2_5ForCausalLM": HYBRID_LING,
    "BailingMoeV3ForCausalLM": LING_V3,
    "ChatGLMForConditionalGeneration": CHATGLM,
    "ChatGLMModel": CHATGLM,
    "DeciLMForCausalLM": typed("nemotron-nas", block_configs=[NAS_BLOCK] * 2),
    "DeepseekForCausalLM": typed("deepseek", EXPERTS),
    "DeepseekV41ForCausalLM": typed(
        "deepseek_v41", DEEPSEEK_V4, compress_ratios=[0, 2], kv_source_layer_ids=[1], index_source_layer_ids=[1]
    ),
    "DomynEdgeForCausalLM": typed("domyn_edge", position_layers=["rope", "nope"], window_sizes=[[128, 0], [-1, 0]]),
    "DoryForCausalLM": typed("dory"),
    "ExaoneMoEForCausalLM": typed("exaone_moe"),
    "Glm5NextForCausalLM": typed("glm5_next_text", SPARSE, num_hidden_layers=4),
    "HYV4FlashForCausalLM": typed("hy_v4_flash", HY_V4),
    "HYV4ForCausalLM": typed("hy_v4", HY_V4),
    "InklingForCausalLM": typed("inkling_text", INKLING),
    "InternLM2ForCausalLM": typed("internlm2"),
    "IQuestLoopCoderForCausalLM": typed("iquestloopcoder", max_window_layers=2),
    "K2HorizonForCausalLM": typed(
        "k2_horizon",
        LING,
        attention_gate_func="silu",
        layernorm_num_groups=1,
        moe_gate_bias=True,
        mova_num_experts=0,
        mova_num_experts_per_tok=0,
        query_key_norm=True,
        rope_head_dim=64,
        router_score_func="sigmoid",
    ),
    "LongcatFlashNgramForCausalLM": typed(
        "longcat_flash", emb_neighbor_num=2, emb_split_num=2, ngram_vocab_size_ratio=2, zero_expert_num=4
    ),
    "MiMoForCausalLM": typed("mimo"),
    "MiMoV2FlashForCausalLM": typed("mimo_v2_flash", MIMO_V2),
    "MiMoV2ForCausalLM": typed("mimo_v2", MIMO_V2),
    "MiMoV2ForCausalLM+fused": typed("mimo_v2", MIMO_V2, attention_projection_layout="fused_qkv"),
    "MiniCPM5MoEForCausalLM": typed("minicpm5_moe"),
    "MiniCPMForCausalLM": typed("minicpm", dim_model_base=256),
    "MiniMaxM3SparseForCausalLM": typed("minimax_m3_vl_text", MINIMAX_M3),
    "MuseGlimmerForCausalLM": typed("muse_glimmer_text"),
    "NemotronForDecision": typed("nemotron_h"),
    "NemotronHPuzzleForCausalLM": typed("nemotron_h_puzzle", MAMBA),
    "NemotronLabsDiffusionForCausalLM": typed("nemotron_labs_diffusion"),
    "NemotronLabsDiffusionModel": typed("nemotron_labs_diffusion"),
    "OlmoHybridForCausalLM": typed("olmo_hybrid"),
    "OrionForCausalLM": typed("orion"),
    "PanguEmbeddedForCausalLM": typed("PanguEmbedded"),
    "PanguProMoEV2ForCausalLM": typed("PanguProMoE", EXPERTS),
    "PanguUltraMoEForCausalLM": typed("pangu_ultra_moe", DEEPSEEK),
    "Plamo3ForCausalLM": typed(
        "plamo3",
        layer_types=["sliding_attention", "full_attention"],
        interleaved_sliding_window=[128, None],
        rope_local_theta=1e4,
    ),
    "RicursiveForCausalLM": typed("ricursive"),
    "SolarForCausalLM": typed("solar"),
    "Step3TextForCausalLM": STEP3,
    "Zamba2ForCausalLM": typed("zamba2", layers_block_type=["mamba", "hybrid"], tie_word_embeddings=True),
}
# Their multimodal wrappers.
CONFIGS |= {
    "BailingMoeV3VLForConditionalGeneration": typed("bailing_moe_v3_vl", text_config=LING_V3),
    "DeepseekV4ForConditionalGeneration": typed("deepseek_v4", DEEPSEEK_V4, DEEPSEEK_TOWER),
    "HYV4FlashVLForConditionalGeneration": typed("hy_v4_flash_vl", text_config=HY_V4),
    "HYV4VLForConditionalGeneration": typed("hy_v4_vl", text_config=HY_V4),
    "InklingForConditionalGeneration": typed("inkling_mm_model", text_config=INKLING),
    "InternS1ForConditionalGeneration": typed("internvl", text_config=QWEN3_MOE),
    "InternS2PreviewForConditionalGeneration": typed("qwen3_5_moe"),
    "KimiK25ForConditionalGeneration": typed(
        "kimi_k25", text_config=typed("kimi_k2", DEEPSEEK, named("DeepseekV3ForCausalLM")), vision_config=KIMI_TOWER
    ),
    "KimiK31ForConditionalGeneration": typed("kimi_k31", text_config=KIMI_LINEAR, vision_config=KIMI_TOWER),
    "KimiVLForConditionalGeneration": typed("kimi_vl", text_config=DEEPSEEK | {"q_lora_rank": None}),
    "MiMoV2OmniForCausalLM": typed("mimo_v2", MIMO_V2, vision_config=MIMO_TOWER),
    "MiniMaxM3SparseForConditionalGeneration": typed(
        "minimax_m3_vl", text_config=MINIMAX_M3, vision_config=MINIMAX_TOWER
    ),
    "MuseGlimmerForConditionalGeneration": typed("muse_glimmer", out_hidden_size=512),
    "Qwen4MoeForConditionalGeneration": typed("qwen4_exp"),
    "Step3VLForConditionalGeneration": typed(
        "step3_vl", vision_config={"output_hidden_size": 128}, text_config=STEP3 | named("Step3TextForCausalLM")
    ),
}
# EAGLE heads, which are checkpoints of their own.
EAGLE_HEADS = {
    "EagleLlamaForCausalLM": typed("llama", num_hidden_layers=1),
    **dict.fromkeys(
        ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"), typed("llama", num_hidden_layers=1, draft_vocab_size=256)
    ),
}
CONFIGS |= EAGLE_HEADS
# From vLLM's names for parameters to a release's, where its loading code and not a mapper tells them.
LING_ATTENTION = {r"self_attn\.o_proj": "attention.dense", "self_attn": "attention"}
DEEPSEEK_DRAFT = {r"^model\.layers\.\d+\.(?:mtp_block\.)?(.*)down_proj": r"mtp.0.\1w2"}
EAGLE3 = {r"^model\.layers\.0": "midlayer", r"^model\.": "", "draft_id_to_target_id": "d2t"}
RENAMES = {
    "EagleLlamaForCausalLM": {r"^model\.": ""},
    "LlamaForCausalLMEagle3": EAGLE3,
    "Ernie4_5_MoeForCausalLM+draft": {r"layers\.\d+\.(mtp_(?:linear_proj|emb_norm|hidden_norm))": r"\1.0"},
    "BailingMoeV2_5ForCausalLM": LING_ATTENTION,
    "BailingMoeV2_5ForCausalLM+draft": {r"mtp_block\.": ""} | LING_ATTENTION,
    "DeepseekV4ForCausalLM+draft": DEEPSEEK_DRAFT,
    "DeepseekV41ForCausalLM+draft": DEEPSEEK_DRAFT,
    "Glm5NextForConditionalGeneration+draft": {r"^model\.": "model.language_model.", r"mtp_block\.": ""},
    "Eagle3LlamaForCausalLM": {r"^model\.": "", "draft_id_to_target_id": "d2t"},
    "IQuestLoopCoderForCausalLM": {r"(gate_projections\.\d+)\.gate_proj": r"\1"},
}
NEXT = {"num_nextn_predict_layers": 1}
QWEN_NEXT = {"mtp_num_hidden_layers": 1}
# The classes whose releases hold draft layers, and what a config then says.
DRAFTS = {
    **dict.fromkeys(
        (
            *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "GlmMoeDsaForCausalLM"),
            *("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "GlmOcrForConditionalGeneration"),
            *("Glm5NextForConditionalGeneration", "Qwen3NextForCausalLM", "Ernie4_5_MoeForCausalLM"),
            *("MiMoForCausalLM", "MiMoV2ForCausalLM", "MiMoV2FlashForCausalLM", "KimiK3ForConditionalGeneration"),
            *("BailingMoeV2_5ForCausalLM", "BailingMoeV3ForCausalLM", "ExaoneMoEForCausalLM", "HYV3ForCausalLM"),
            *("Exaone4_5_ForConditionalGeneration", "HYV4ForCausalLM", "PanguUltraMoEForCausalLM"),
        ),
        NEXT,
    ),
    **dict.fromkeys(
        (
            *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
            *("Qwen3_5ForCausalLM", "Qwen4ExpForConditionalGeneration"),
        ),
        QWEN_NEXT,
    ),
    "MiniMaxM3SparseForConditionalGeneration": {"num_mtp_modules": 1},
    "NemotronHForCausalLM": NEXT | {"mtp_hybrid_override_pattern": "*E"},
    "DeepseekV41ForCausalLM": NEXT
    | {"dspark_block_size": 4, "dspark_markov_rank": 128, "dspark_target_layer_ids": [0, 1]},
}
# Why vLLM's other text-generation classes have no small model.
UNBUILT = {
    **dict.fromkeys(
        ("FlintForCausalLM", "Rnj1ForCausalLM", "Step1ForCausalLM"),
        "It needs an attention backend that is not the default",
    ),
    **dict.fromkeys(
        ("MistralLarge3ForCausalLM", "MistralLarge4ForCausalLM"),
        "It is released in Mistral's own format, which names no class",
    ),
    **dict.fromkeys(
        ("HCXVisionV2ForCausalLM", "UnlimitedOCR2TextForCausalLM"), "No small config for it has been worked out"
    ),
    "ErgoForCausalLM": "The names of its experts could not be worked back from vLLM's model",
    "Step5ForCausalLM": "Building its attention needs a real GPU",
}


def has_draft(source_name):
    """Whether an engine is to build a draft model for this source."""
    return source_name.endswith(DRAFT) or source_name in EAGLE_HEADS
