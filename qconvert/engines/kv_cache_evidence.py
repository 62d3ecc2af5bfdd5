"""Where the conformance run has tried our outputs with `--kv-cache`. A test holds this list to its results."""

from qconvert.engines.deployment import Deployment
from qconvert.layouts.stamp import KEY

_DECODERS = (
    "Gemma2 Gemma3 Gemma3n Glm4 Glm4Moe GraniteMoe Llama Mistral Mixtral Phi Phi3 PhiMoE Qwen2 Qwen2Moe Qwen3 Qwen3Moe"
    " Qwen3Next"
)
_MULTIMODAL = (
    "Gemma3 Gemma4 Glm4v Glm4vMoe Llama4 Llava Mistral3 Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe"
)
TRIED = {f"{name}ForCausalLM" for name in _DECODERS.split()}
TRIED |= {f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()}
UNTRIED = "It has not been tried on this architecture with scales for the KV cache; use verify --run."


def has_our_cache(deployment: Deployment) -> bool:
    """Whether qconvert wrote this checkpoint, with scales for the KV cache."""
    if deployment.reader is None or KEY not in deployment.reader.catalog.metadata:
        return False
    return bool(deployment.quantization_config.get("kv_cache_scheme"))


def is_untried(deployment: Deployment) -> bool:
    """Whether it has our scales for the KV cache, in an architecture that has not been run with them."""
    return has_our_cache(deployment) and deployment.model.class_name not in TRIED
