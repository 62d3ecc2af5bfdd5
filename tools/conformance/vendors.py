"""Forms that vendors release and that no layout of ours writes. `--like` copies them from these outlines."""

import re

PROJECTION = re.compile(r"layers\.\d+\..*(?:_proj|\.w(?:\d|[qkvo]|kv|[qo]_[ab]))\.weight")
KEPT = re.compile("compressor|weights_proj")


def _with_scales(outline, parts_of, config):
    tensors = {}
    for name, (dtype, shape) in outline["tensors"].items():
        if PROJECTION.search(name) and not KEPT.search(name):
            tensors |= {name.removesuffix("weight") + last: part for last, part in parts_of(name, *shape).items()}
        else:
            tensors[name] = dtype, shape
    return {"config": outline["config"] | config, "tensors": tensors}


def _fp8(outline, **settings):
    kept = (name for name, (_, shape) in outline["tensors"].items() if len(shape) == 2 and not PROJECTION.search(name))
    ignored = [name.removesuffix(".weight") for name in kept if "embed" not in name]
    return {"quantization_config": {"quant_method": "fp8", "ignored_layers": ignored, **settings}}


def per_tensor(outline, activations):
    scales = dict.fromkeys(("weight_scale", "input_scale")[: 1 + (activations == "static")], ("F32", []))
    config = _fp8(outline, activation_scheme=activations)
    return _with_scales(outline, lambda _, *shape: {"weight": ("F8_E4M3", shape), **scales}, config)


def minimax_mxfp8(outline):
    def parts(_, rows, columns):
        return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("U8", [rows, columns // 32])}

    return _with_scales(
        outline, parts, _fp8(outline, quant_method="mxfp8", activation_scheme="dynamic", weight_block_size=[1, 32])
    )


def mistral(outline):
    config = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    scales = dict.fromkeys(("qscale_weight", "qscale_act"), ("BF16", []))
    return _with_scales(outline, lambda _, *shape: {"weight": ("F8_E4M3", shape), **scales}, config)


def deepseek_v4(outline):
    def parts(name, rows, columns):
        if ".experts." in name:
            return {"weight": ("I8", [rows, columns // 2]), "scale": ("F8_E8M0", [rows, columns // 32])}
        return {"weight": ("F8_E4M3", [rows, columns]), "scale": ("F8_E8M0", [rows // 128, columns // 128])}

    settings = {"activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return _with_scales(
        outline, parts, {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", **settings}}
    )


def gpt_oss(outline):
    tensors = {}
    for name, (dtype, shape) in outline["tensors"].items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            grid = [shape[0], shape[2], shape[1] // 32]
            tensors |= {f"{name}_blocks": ("U8", [*grid, 16]), f"{name}_scales": ("U8", grid)}
        else:
            tensors[name] = dtype, shape
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    return {"config": outline["config"] | config, "tensors": tensors}


PLAIN = ("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "MistralForCausalLM", "MixtralForCausalLM")
# Each form, and the sources that it is tried on.
VENDORS = {
    "per-tensor": (lambda outline: per_tensor(outline, "dynamic"), PLAIN),
    "per-tensor-static": (lambda outline: per_tensor(outline, "static"), PLAIN),
    "minimax": (minimax_mxfp8, PLAIN),
    "mistral": (mistral, ("params.json",)),
    "deepseek-v4": (deepseek_v4, ("DeepseekV4ForCausalLM",)),
    "gpt-oss": (gpt_oss, ("GptOssForCausalLM",)),
}
