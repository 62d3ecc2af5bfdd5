"""Real transformers architectures, built small from their own config classes, and inputs for them."""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

VOCABULARY, IMAGE_TOKEN, IMAGE_SIZE = 320, 319, 32
# Two blocks of 128 across and three down, so that a scale on the wrong axis cannot broadcast.
WIDTH, INNER = 256, 384
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size d_model n_embd dim embed_dim out_hidden_size word_embed_proj_dim projection_dim lru_width",
    INNER: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size d_ff n_inner"
    " ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim shared_intermediate_size moe_shared_expert_intermediate_size",
    128: "q_lora_rank kv_lora_rank embedding_size",
    64: "head_dim d_kv v_head_dim max_position_embeddings n_positions",
    IMAGE_SIZE: "image_size qk_nope_head_dim qk_rope_head_dim",
    16: "patch_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers depth"
    " num_key_value_heads num_experts_per_tok eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    IMAGE_TOKEN: "image_token_id image_token_index",
    0.05: "initializer_range init_std",  # so that every layer has a say in the logits
}
SMALL = {key: value for value, keys in SIZES.items() for key in keys.split()}
# Vision towers are a small part of real models too.
TOWER = SMALL | {"hidden_size": 32, "embed_dim": 32, "intermediate_size": 64, "head_dim": 8, "num_key_value_heads": 4}

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
LATENT = {"num_key_value_heads": 4, "head_dim": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
QWEN3_VL = {"text_config": MROPE, "vision_config": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}}
# What the sizes above do not settle.
SPECIAL = {
    "bamba": {**MAMBA2, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 256},
    },
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "falcon_h1": {**MAMBA2, "mamba_d_ssm": 512},
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4": {
        "vision_config": {
            "vision_output_dim": 256,
            "intermediate_size": 128,
            "projector_input_dim": 256,
            "projector_output_dim": 256,
        }
    },
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "molmo2": {"vision_config": {"image_size": [32, 32]}, "adapter_config": {"vit_layers": [-1, -2]}},
    "t5": {"decoder_start_token_id": 0},
    **{name: {"num_labels": 64} for name in ("vit", "dinov2")},
    "qwen2_vl": {"text_config": MROPE, "vision_config": {"hidden_size": WIDTH}},
    "qwen2_5_vl": {"text_config": MROPE},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL,
    "qwen3_next": HYBRID,
    "qwen3_5": {"text_config": HYBRID},
    "qwen3_5_moe": {"text_config": HYBRID},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "whisper": {"max_source_positions": 16, "max_target_positions": 32, "begin_suppress_tokens": None},
}
# The class that most checkpoints of a type have is the first that these offer.
TASKS = (
    {"clip": "CLIPModel"},
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CTC_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)


def model_class(model_type):
    name = next(task[model_type] for task in TASKS if model_type in task)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def small_settings(config_class, special, sizes=SMALL):
    settings = {field.name: sizes[field.name] for field in dataclasses.fields(config_class) if field.name in sizes}
    settings |= special
    for key in config_class.sub_configs:
        if (inner := getattr(config_class(), key, None)) is not None:
            settings[key] = small_settings(type(inner), special.get(key, {}), TOWER if "vision" in key else SMALL)
            settings[key] |= {"model_type": inner.model_type} if inner.model_type else {}
    return settings


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**small_settings(config_class, SPECIAL.get(model_type, {}) | changes))


def save_tiny(model_type, folder, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model_class(model_type)(tiny_config(model_type, **changes)).to(dtype).save_pretrained(folder)
    return folder


def inputs_for(model):
    """Text for a language model, with an image if it takes the plain kind; pixels or sound for the rest."""
    config, random = model.config, torch.Generator().manual_seed(1)
    ids = torch.randint(3, 300, (2, 12), generator=random)
    pixels = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE, generator=random).to(model.dtype)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": pixels}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 2000, generator=random).to(model.dtype)}
    inputs = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        sound = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=random)
        return inputs | {"input_features": sound.to(model.dtype)}
    if config.model_type in ("llava", "gemma3", "paligemma"):
        ids[:, 1:5] = IMAGE_TOKEN
    if config.model_type in ("llava", "gemma3", "paligemma", "clip"):
        inputs["pixel_values"] = pixels
    return inputs | {"input_ids": ids}
