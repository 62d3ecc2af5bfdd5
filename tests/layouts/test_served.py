"""What configs tell an engine to round at run time, in other tools' checkpoints and in ours."""

import json

import pytest
import torch

from qconvert.errors import InputError
from qconvert.inputs.locate import open_checkpoint
from qconvert.layouts.served import Rounding, cache_roundings, input_rounding, usual_input_scheme
from qconvert.report.layer_formats import kv_cache_of
from qconvert.schemes.formats import E4M3, INT8
from qconvert.schemes.scheme import MXFP8, ROW, TENSOR, Scheme
from qconvert.weights.weight import precision_of
from tests.checkpoints import DOWN, K, Q
from tests.layouts.files import FOREIGN, exponents, fp8, parts, quantize, raw, read, save, scales

ATTENTION = "model.layers.0.self_attn"
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
# The scheme of the inputs, and the last name of their stored scale.
FOREIGN_INPUTS = {
    "auto-round-fp8": ("fp8-tensor", "input_scale"),
    "auto-round-fp8-block": ("fp8-group128", None),
    "auto-round-mxfp4": ("mxfp4", None),
    "auto-round-mxfp8": ("mxfp8", None),
    "auto-round-nvfp4": ("nvfp4", "input_global_scale"),
    "llmcompressor-fp8-block": ("fp8-group128", None),
    "llmcompressor-fp8-row": ("fp8-token", None),
    "llmcompressor-fp8-tensor": ("fp8-token", None),
    "llmcompressor-int8": ("int8-row", None),
    "modelopt-fp8": ("fp8-tensor", "input_scale"),
    "modelopt-fp8-row": ("fp8-token", None),
    "modelopt-mxfp4": ("mxfp4", None),
    "modelopt-mxfp8": ("mxfp8", None),
    "modelopt-nvfp4": ("nvfp4", "input_scale"),
    "quark-fp8": ("fp8-tensor", "input_scale"),
    "quark-int8": ("int8-tensor", "input_scale"),
    "quark-nvfp4": ("nvfp4", "input_scale_2"),
    "quark-ptpc-fp8": ("fp8-token", None),
}


def rounding_of(path, module=Q):
    reading = read(path).whole()
    weight = reading.weights[f"{module}.weight"]
    rounding = input_rounding(reading, weight)
    if rounding and weight.scheme:  # the summary's name for the precision must agree
        assert precision_of(weight) == f"W{weight.scheme.element.bits}A{rounding.scheme.element.bits}"
    return rounding


def caches_of(path):
    return cache_roundings(read(path).whole(), open_checkpoint(path).config)


def with_inputs(parent, name, tensors=(), **inputs):
    """Returns a copy of one of llm-compressor's checkpoints, with other settings for its inputs."""
    stored, config = parts(name)
    config["config_groups"]["group_0"]["input_activations"] = inputs
    return save(parent, stored | dict(tensors), quantization=config)


@pytest.mark.parametrize("name", sorted(file.stem for file in (FOREIGN / "expected").iterdir()))
def test_every_foreign_checkpoint_says_how_its_inputs_are_rounded(name):
    reading = read(FOREIGN / name)
    for weight in reading.weights.values():
        assert (input_rounding(reading, weight) is None) == (weight.activations == "none"), weight.name
    assert caches_of(FOREIGN / name) == {}


@pytest.mark.parametrize("name", FOREIGN_INPUTS)
def test_foreign_inputs_have_the_scheme_and_scale_of_their_config(name):
    scheme_name, scale_name = FOREIGN_INPUTS[name]
    rounding = rounding_of(FOREIGN / name)
    assert rounding.scheme.name == scheme_name
    assert rounding.is_static == bool(scale_name)
    assert (rounding.scale and rounding.scale.name) == (scale_name and f"{Q}.{scale_name}")
    assert rounding.scale_divides == (scale_name == "input_global_scale")
    assert rounding.zero is None


@pytest.mark.parametrize(
    ("layout", "scheme", "activations", "expected"),
    [
        ("compressed-tensors", "int8-row", "dynamic", "int8-row"),
        ("compressed-tensors", "fp8-e5m2-token", None, "fp8-token"),
        ("compressed-tensors", "fp8-tensor", None, "fp8-token"),
        ("fp8", "fp8-block128", None, "fp8-group128"),
        ("compressed-tensors", "nvfp4", "static", "nvfp4"),
        ("compressed-tensors", "mxfp4", "dynamic", "mxfp4"),
        ("fp8", "fp8-tensor", "static", "fp8-tensor"),
        ("fp8", "mxfp8", None, "mxfp8"),
        ("modelopt", "nvfp4", "static", "nvfp4"),
        ("torchao", "int8-row", "dynamic", "int8-row"),
        ("torchao", "fp8-token", "dynamic", "fp8-token"),
    ],
)
def test_our_outputs_have_the_usual_input_scheme(llama, stats, tmp_path, layout, scheme, activations, expected):
    calibration = stats if activations == "static" else None
    options = {"layout": layout, "scheme": scheme, "activations": activations, "calibration": calibration}
    options["transform"] = "none"
    reading = read(quantize(llama, tmp_path / "out", **options))
    assert reading.weights.quantized
    for weight in reading.weights.quantized:
        rounding = input_rounding(reading, weight)
        assert rounding.scheme == usual_input_scheme(weight)
        assert rounding.scheme.name == expected
        assert (rounding.scale is not None) == (activations == "static")


def test_w4a8_and_asymmetric_inputs_are_as_the_group_says(tmp_path):
    token = {"num_bits": 8, "strategy": "token", "dynamic": True}
    w4a8 = with_inputs(tmp_path, "llmcompressor-int4", type="float", **token)
    assert rounding_of(w4a8) == Rounding(Scheme(E4M3, ROW), is_static=False)
    asymmetric = with_inputs(tmp_path, "llmcompressor-int8", type="int", symmetric=False, **token)
    assert rounding_of(asymmetric).scheme == Scheme(INT8, ROW, zero_point=True)
    stored = {f"{Q}.input_scale": scales(1), f"{Q}.input_zero_point": torch.tensor([-3], dtype=torch.int8)}
    static = with_inputs(tmp_path, "llmcompressor-int8", stored, type="int", strategy="tensor", symmetric=False)
    assert rounding_of(static).zero.name == f"{Q}.input_zero_point"
    with pytest.raises(InputError, match=f"{K} cannot be run.*static scale"):
        rounding_of(static, K)


@pytest.mark.parametrize(
    ("preset", "expected", "scale_name"),
    [
        ("FP8", "fp8-tensor", "input_scale"),
        ("FP8_DYNAMIC", "fp8-token", None),
        ("FP8_BLOCK", "fp8-group128", None),
        ("W4A8", "int8-row", None),
        ("W4AFP8", "fp8-token", None),
        ("NVFP4", "nvfp4", "input_global_scale"),
        ("MXFP4", "mxfp4", None),
        ("MXFP8", "mxfp8", None),
    ],
)
def test_the_inputs_of_the_librarys_presets(tmp_path, preset, expected, scale_name):
    from compressed_tensors.quantization import preset_name_to_scheme

    inputs = json.loads(preset_name_to_scheme(preset, ["Linear"]).input_activations.model_dump_json())
    stored = {f"{Q}.{scale_name}": scales(1)} if scale_name else {}
    rounding = rounding_of(with_inputs(tmp_path, "llmcompressor-int4", stored, **inputs))
    assert rounding.scheme.name == expected
    assert (rounding.is_static, rounding.scale_divides) == (bool(scale_name), preset == "NVFP4")


def test_two_groups_of_one_scheme_keep_their_own_inputs(tmp_path):
    tensors, config = parts("llmcompressor-int8")
    groups = config["config_groups"]
    groups["group_1"] = {**groups["group_0"], "targets": ["re:.*down_proj"], "input_activations": None}
    path = save(tmp_path, tensors, quantization=config)
    assert rounding_of(path, DOWN) is None
    assert rounding_of(path, Q).scheme.name == "int8-row"


@pytest.mark.parametrize(
    "inputs",
    [
        {"type": "float", "num_bits": 5, "strategy": "token", "dynamic": True},
        {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": False},
        {"type": "int", "num_bits": 8, "strategy": "channel", "dynamic": False},
        {"type": "int", "num_bits": [8], "strategy": "group", "group_size": "x"},
    ],
)
def test_an_inexpressible_rounding_is_refused_by_name_and_still_reads(tmp_path, inputs):
    path = with_inputs(tmp_path, "llmcompressor-int8", **inputs)
    assert read(path).whole().weights.quantized
    with pytest.raises(InputError, match=f"{Q} cannot be run.*input_activations"):
        rounding_of(path)


def test_a_group_with_no_weights_rounds_dense_layers_or_attention(tmp_path):
    tensors = {f"{Q}.weight": scales(8, 8), "model.norm.weight": scales(8), "model.embed_tokens.weight": scales(8, 8)}
    dynamic = {**FP8_CACHE, "strategy": "token", "dynamic": True}

    def targeting(target):
        group = {"targets": [target], "input_activations": dynamic}
        return save(
            tmp_path, tensors, quantization={"quant_method": "compressed-tensors", "config_groups": {"a": group}}
        )

    expected = Rounding(Scheme(E4M3, ROW), is_static=False)
    linear = targeting("Linear")
    assert rounding_of(linear) == expected
    assert rounding_of(linear, "model.norm") is None
    assert rounding_of(linear, "model.embed_tokens") is None
    assert caches_of(linear) == {}
    for target in ("LlamaAttention", "re:.*self_attn$"):
        assert rounding_of(targeting(target)) is None
        assert caches_of(targeting(target)) == {"": (expected, expected, expected)}
    with pytest.raises(InputError, match="LlamaRMSNorm"):
        rounding_of(targeting("LlamaRMSNorm"))


def test_deepseeks_fp4_experts_take_fp8_inputs(tmp_path):
    tensors = {f"{Q}.weight": fp8(128, 128), f"{Q}.scale": exponents(1, 1)}
    tensors |= {f"{DOWN}.weight": raw(4, 64), f"{DOWN}.scale": exponents(4, 4)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    path = save(tmp_path, tensors, quantization=config)
    expected = Rounding(Scheme(E4M3, (1, 128)), is_static=False, powers_of_two=True)
    assert rounding_of(path, Q) == rounding_of(path, DOWN) == expected


def test_fbgemm_caps_its_scales(tmp_path):
    tensors = {f"{Q}.weight": fp8(4, 8), f"{Q}.weight_scale": scales(4, 1)}
    path = save(tmp_path, tensors, quantization={"quant_method": "fbgemm_fp8", "activation_scale_ub": 900})
    assert rounding_of(path) == Rounding(Scheme(E4M3, ROW), is_static=False, limit=900.0)


def test_modelopts_w4a8_has_static_fp8_inputs(tmp_path):
    tensors = {f"{Q}.weight": raw(4, 32), f"{Q}.weight_scale": exponents(4, 2), f"{Q}.input_scale": scales(1)}
    rounding = rounding_of(save(tmp_path, tensors, quantization={"quant_algo": "W4A8_MXFP4_FP8"}))
    assert (rounding.scheme, rounding.scale.name) == (Scheme(E4M3, TENSOR), f"{Q}.input_scale")


def test_quark_and_auto_round_pair_fp4_weights_with_8_bit_inputs(tmp_path):
    tensors, config = parts("quark-mxfp4-weight-only")
    per_token = parts("quark-ptpc-fp8")[1]["global_quant_config"]["input_tensors"]
    config["global_quant_config"]["input_tensors"] = per_token
    assert rounding_of(save(tmp_path, tensors, quantization=config)).scheme == Scheme(E4M3, ROW)
    tensors, config = parts("auto-round-mxfp4")
    assert rounding_of(save(tmp_path, tensors, quantization=config | {"act_bits": 8})).scheme == MXFP8


def test_a_stack_has_an_input_scale_for_each_expert(tmp_path):
    stack = "model.layers.0.mlp.experts.down_proj"
    tensors = {stack: fp8(3, 4, 8), f"{stack}_scale": scales(3), f"{stack}_activation_scale": scales(3)}
    reading = read(save(tmp_path, tensors, quantization={"quant_method": "fp8", "activation_scheme": "static"}))
    assert input_rounding(reading, reading.weights[stack]).scale.shape == (3,)


def test_torchaos_own_settings_are_followed(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerRow, PerTensor
    from torchao.quantization.quantize_ import workflows

    capped = workflows.QuantizeTensorToFloat8Kwargs(granularity=PerTensor(), hp_value_ub=100.0)
    asymmetric = workflows.QuantizeTensorToInt8Kwargs(PerRow(), MappingType.ASYMMETRIC)
    weights = {
        f"{Q}.weight": Float8Tensor.from_hp(scales(16, 32), act_quant_kwargs=capped),
        f"{K}.weight": Int8Tensor.from_hp(scales(16, 32), PerRow(), act_quant_kwargs=asymmetric),
    }
    tensors, metadata = flatten_tensor_state_dict(weights)
    path = save(tmp_path, tensors, metadata=metadata)
    assert rounding_of(path, Q) == Rounding(Scheme(E4M3, TENSOR), is_static=False, limit=100.0)
    assert rounding_of(path, K) == Rounding(Scheme(INT8, ROW, zero_point=True), is_static=False)


def test_llm_int8_leaves_outliers_unrounded_unless_its_threshold_is_zero(tmp_path):
    tensors = {f"{Q}.weight": raw(4, 8).view(torch.int8), f"{Q}.SCB": scales(4)}
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    plain = Rounding(Scheme(INT8, ROW), is_static=False)
    assert rounding_of(save(tmp_path, tensors, quantization=config)) == plain._replace(outlier_threshold=6.0)
    assert rounding_of(save(tmp_path, tensors, quantization=config | {"llm_int8_threshold": 0.0})) == plain


def test_mlx_rounds_the_inputs_of_linear_layers_on_request(llama, tmp_path):
    path = quantize(llama, tmp_path / "out", layout="mlx", scheme="mxfp8")
    assert rounding_of(path) is None
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"quantize_activations": True}))
    assert rounding_of(path) == Rounding(MXFP8, is_static=False)
    assert rounding_of(path, "model.embed_tokens") is None


@pytest.mark.parametrize(
    ("keys", "values", "queries"),
    [
        ("k_scale", "v_scale", "q_scale"),
        ("k_proj.k_scale", "v_proj.v_scale", None),
        ("attn.k_scale", "attn.v_scale", "attn.q_scale"),
        ("kv_scale", "kv_scale", None),
        ("k_proj.output_scale", "v_proj.output_scale", None),
    ],
)
def test_cache_scales_are_found_under_each_of_their_names(tmp_path, keys, values, queries):
    tensors, config = parts("llmcompressor-fp8-row")
    tensors |= {f"{ATTENTION}.{name}": scales(1) for name in (keys, values, queries) if name}
    caches = caches_of(save(tmp_path, tensors, quantization=config | {"kv_cache_scheme": FP8_CACHE}))
    assert list(caches) == [ATTENTION]
    found = [rounding and rounding.scale.name for rounding in caches[ATTENTION]]
    assert found == [name and f"{ATTENTION}.{name}" for name in (keys, values, queries)]
    assert caches[ATTENTION].keys.scheme == Scheme(E4M3, TENSOR)


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_our_cache_has_scales_in_every_layer(llama, stats, tmp_path, layout):
    path = quantize(llama, tmp_path / "out", scheme="fp8-token", layout=layout, kv_cache="fp8", calibration=stats)
    caches = caches_of(path)
    layer_count = open_checkpoint(path).config["num_hidden_layers"]
    assert sorted(caches) == [f"model.layers.{number}.self_attn" for number in range(layer_count)]
    assert all(cache.keys.scale and cache.values.scale and not cache.queries for cache in caches.values())


def test_a_cache_with_no_stored_scales_covers_every_module(tmp_path):
    tensors, config = parts("llmcompressor-fp8-row")
    for dynamic in (True, False):
        path = save(tmp_path, tensors, quantization=config | {"kv_cache_scheme": FP8_CACHE | {"dynamic": dynamic}})
        rounding = Rounding(Scheme(E4M3, TENSOR), is_static=not dynamic)
        assert caches_of(path) == {"": (rounding, rounding, None)}


def test_quarks_cache_is_the_outputs_of_two_projections(tmp_path):
    tensors, config = parts("quark-fp8")
    entry = config["global_quant_config"] | {"output_tensors": config["global_quant_config"]["input_tensors"]}
    config["kv_cache_quant_config"] = config["layer_quant_config"] = {"*k_proj": entry, "*v_proj": entry}
    tensors |= {f"{ATTENTION}.{name}_proj.output_scale": scales(1) for name in "kv"}
    path = save(tmp_path, tensors, quantization=config)
    assert caches_of(path)[ATTENTION].keys.scale.name == f"{K}.output_scale"
    assert rounding_of(path, K).is_static
    assert kv_cache_of({"quantization_config": config}) == "fp8"


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        (["k_proj.k_scale"], {"kv_cache_quant_algo": "FP8"}, "none for the values"),
        (["k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias"], {"kv_cache_quant_algo": "FP8"}, "k_bias"),
        ([], {"kv_cache_quant_algo": "NVFP4"}, "nvfp4"),
    ],
)
def test_a_cache_that_cannot_be_simulated_is_refused(tmp_path, stored, settings, message):
    tensors, config = parts("modelopt-fp8")
    tensors |= {f"{ATTENTION}.{name}": scales(1) for name in stored}
    with pytest.raises(InputError, match=message):
        caches_of(save(tmp_path, tensors, quantization=config | settings))
