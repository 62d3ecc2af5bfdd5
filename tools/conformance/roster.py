"""Which models the conformance run covers."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tools.architectures import FAMILIES
from tools.conformance.settings import SHARED_CACHE
from tools.conformance.sources import Source
from tools.tiny_models import model_class

# Every scheme, layout and kind of activations is tried on these two. What fails there fails for want of a kernel.
REFERENCES = {"linear": "Qwen3ForCausalLM", "experts": "Qwen3MoeForCausalLM"}
# The most used families. They also run with --target vllm, and in every main form at tensor-parallel 2.
COMMON = (
    *("LlamaForCausalLM", "Llama4ForConditionalGeneration", "LlavaForConditionalGeneration"),
    *("Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Qwen3NextForCausalLM"),
    *(f"Qwen{name}ForConditionalGeneration" for name in ("2VL", "2_5_VL", "3VL", "3VLMoe", "3_5", "3_5Moe")),
    *("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM"),
    *("MistralForCausalLM", "MixtralForCausalLM", "Mistral3ForConditionalGeneration", "params.json"),
    *("Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma4ForConditionalGeneration"),
    *("Gemma4ForConditionalGeneration+experts", "Glm4ForCausalLM", "Glm4MoeForCausalLM", "GlmMoeDsaForCausalLM"),
    *("Gemma4ForConditionalGeneration+shared", "Gemma3nForCausalLM", "GraniteMoeForCausalLM"),
    *("Glm4vForConditionalGeneration", "Glm4vMoeForConditionalGeneration"),
    *("PhiForCausalLM", "Phi3ForCausalLM", "PhiMoEForCausalLM", "BertModel", "WhisperForConditionalGeneration"),
)
# These have stacked experts, and are in none of transformers' lists of language models.
STACKED = ("DiffusionGemmaForBlockDiffusion", "Mistral4ForCausalLM")
KIMI = {"q_lora_rank": 128, "num_experts": 8, "moe_intermediate_size": 512}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
# Forms with layers that the class's usual one lacks, and classes that transformers knows by another name or not at all.
OTHER_FORMS = (
    Source("DeepseekV2ForCausalLM+lite", {"q_lora_rank": None}),
    Source("DeepseekV3ForCausalLM+lite", {"q_lora_rank": None}),
    Source("Gemma4ForCausalLM+experts", GEMMA_EXPERTS),
    Source("Gemma4ForConditionalGeneration+experts", {"text_config": GEMMA_EXPERTS}),
    Source("Gemma4ForConditionalGeneration+audio", {"audio_config": {"model_type": "gemma4_audio"}}),
    Source("Gemma4ForConditionalGeneration+shared", {"text_config": SHARED_CACHE}),
    Source("PhiMoEForCausalLM", built_as="PhimoeForCausalLM"),
    Source("KimiK3ForConditionalGeneration", KIMI, "KimiLinearForCausalLM"),
    Source("Step3p5ForCausalLM", built_as="Step3p7ForConditionalGeneration"),
    Source("params.json", built_as="MistralForCausalLM"),
    *map(Source, ("Qwen3Model", "Qwen3ForSequenceClassification", "LlamaForSequenceClassification")),
)


def _sizes(width, heads, shared, inner, **more):
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "intermediate_size": inner,
    } | more


# Other shapes and dtypes. No table is made from these, so they test the rules on shapes.
HELD_OUT = (
    Source("LlamaForCausalLM+ragged", _sizes(576, 9, 3, 1536, tie_word_embeddings=True)),
    Source("LlamaForCausalLM+narrow", _sizes(256, 4, 1, 352)),
    Source("LlamaForCausalLM+wide", _sizes(512, 8, 4, 1024)),
    Source("Qwen2ForCausalLM+ragged", _sizes(896, 14, 2, 608)),
    Source("Qwen3MoeForCausalLM+wide", _sizes(512, 8, 4, 512, num_hidden_layers=3)),
    Source("Qwen3MoeForCausalLM+ragged", _sizes(320, 4, 2, 512, moe_intermediate_size=192)),
    Source("Qwen3MoeForCausalLM+narrow", _sizes(256, 4, 2, 512, moe_intermediate_size=96)),
    Source("Qwen3MoeForCausalLM+odd", _sizes(256, 4, 2, 512, moe_intermediate_size=384)),
    Source(
        "KimiK3ForConditionalGeneration+narrow",
        KIMI | {"moe_intermediate_size": 64, "num_experts": 64},
        "KimiLinearForCausalLM",
    ),
    Source("Llama4ForCausalLM+experts", {"moe_layers": [0, 1], "interleave_moe_layer_step": 1}),
    Source("Phi3ForCausalLM+narrow", _sizes(256, 4, 1, 320)),
    Source("FalconForCausalLM+narrow", {"multi_query": True}),
    Source("FalconH1ForCausalLM+narrow", {"mamba_d_state": 16, "num_hidden_layers": 5}),
    Source("BertModel+narrow", {"hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 12}),
)
HELD_OUT_NAMES = {source.name for source in HELD_OUT}


def roster(vllm_classes):
    """Each class that both engines have, each language model, which vLLM may run as transformers', and the sweep's."""
    types = {
        *" ".join(FAMILIES.values()).split(),
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    swept = (model_class(name).__name__ for name in types)
    names = {*swept, *STACKED, *set(vllm_classes).intersection(dir(transformers))} - {"PhimoeForCausalLM"}
    return sorted((*map(Source, names), *OTHER_FORMS, *HELD_OUT), key=lambda source: source.name)
