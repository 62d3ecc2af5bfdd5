"""Which models the conformance run covers."""

import hashlib

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tools.architectures import FAMILIES
from tools.conformance import makers
from tools.conformance.settings import SHARED_CACHE
from tools.conformance.sources import Source
from tools.tiny_models import model_class

# Every scheme, layout and kind of activations is tried on these two. What fails there fails for want of a kernel.
REFERENCES = {"linear": "Qwen3ForCausalLM", "experts": "Qwen3MoeForCausalLM"}
# The most used families. They also run with --target, and in every main form at tensor-parallel 2.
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
# The classes that SGLang is tried on, besides those: the other families that are most served.
IN_SGLANG = {
    *(f"{name}ForCausalLM" for name in ("GptOss", "Glm4MoeLite", "MiniMaxM2", "KimiLinear", "MiMo")),
    *(f"{name}ForCausalLM" for name in ("MiMoV2", "NemotronH", "Granite", "GraniteMoeHybrid", "Cohere2", "Olmo2")),
    *(f"{name}ForCausalLM" for name in ("Ernie4_5_Moe", "BailingMoeV2", "Exaone4", "HYV3", "Lfm2", "Lfm2Moe")),
    *(f"{name}ForCausalLM" for name in ("FalconH1", "Apertus", "Afmoe", "InternLM2", "Ministral3", "Gemma4")),
    *(f"{name}ForConditionalGeneration" for name in ("KimiK25", "KimiK3", "KimiVL", "Qwen4Exp", "MiniMaxM3Sparse")),
    *("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM", "LlamaForCausalLMEagle3"),
}
# One class in so many is held out. Its results are not looked at while rules are written, and are reported apart.
HELD_OUT_RATIO = 5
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
OTHER_SHAPES = (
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
    Source("FalconH1ForCausalLM+groups", {"mamba_n_groups": 2}),
    Source("BertModel+narrow", {"hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 12}),
)
OTHER_SHAPES_NAMES = {source.name for source in OTHER_SHAPES}


def roster(vllm_classes):
    """Each class that both engines have, each language model, which vLLM may run as transformers', and the sweep's."""
    types = {
        *" ".join(FAMILIES.values()).split(),
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    swept = (model_class(name).__name__ for name in types)
    names = {*swept, *STACKED, *set(vllm_classes).intersection(dir(transformers))} - {"PhimoeForCausalLM"}
    return sorted((*map(Source, names), *OTHER_FORMS, *OTHER_SHAPES, *_derived(names)), key=lambda source: source.name)


def _derived(built_by_transformers):
    """Yields the sources whose tensors are worked back from vLLM's model, with and without draft layers."""
    names = {}
    for name, config in makers.CONFIGS.items():
        names[name] = f"{name}+released" if name in built_by_transformers else name
        yield Source(names[name], config, is_derived=True)
    for name, changes in makers.DRAFTS.items():
        yield Source(name + makers.DRAFT, changes, is_derived=True, base=names.get(name, name))


def class_of(source_name):
    return source_name.partition("+")[0]


def is_tried_in(engine, source_name):
    if engine != "sglang":
        return True
    return class_of(source_name) in IN_SGLANG or (class_of(source_name) in COMMON and source_name != "params.json")


def is_split_on_one_gpu(source_name):
    """Whether only the newest GPU tries this source over two ranks. An architecture's own code cuts alike on all."""
    return source_name not in COMMON and source_name not in OTHER_SHAPES_NAMES


def is_held_out(source_name):
    digest = hashlib.sha256(class_of(source_name).encode()).digest()
    return digest[0] % HELD_OUT_RATIO == 0 and class_of(source_name) not in REFERENCES.values()
