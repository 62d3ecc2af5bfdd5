"""Skip and target lists that spell a layer as a loader does, or forget a draft layer, in each layout that has them."""

import json

import pytest
import torch
import transformers

import qconvert
from tests.checkpoints import TINY_LLAMA, codes_of, normal
from tests.layouts.files import E4M3, load, quantize, read, save

# Mistral 3's modules, as its files and as transformers name them.
TOWERS = ["vision_tower", "multi_modal_projector"]
LOADED_TOWERS = [f"model.{tower}" for tower in TOWERS]
STORED_DOWN = "language_model.model.layers.0.mlp.down_proj"
LOADED_DOWN = "model.language_model.layers.0.mlp.down_proj"
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "tensor"}
QUARK_WEIGHTS = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}


def in_fp8(**parts):
    return lambda weight: {"weight": weight.to(E4M3)} | {name: torch.ones(shape) for name, shape in parts.items()}


def in_words(code_shape):
    def parts(weight):
        rows, columns = weight.shape
        return {
            "qweight": torch.full(code_shape(rows, columns), 0x12345678, dtype=torch.int32),
            "qzeros": torch.full((columns // 32, rows // 8), 0x77777777, dtype=torch.int32),
            "scales": torch.ones(columns // 32, rows, dtype=torch.float16),
        }

    return parts


def under(modules):
    return [rf"re:{module}(\..*)?$" for module in modules]


GPTQ_PARTS = in_words(lambda rows, columns: (columns // 8, rows))
INT4 = {"bits": 4, "group_size": 32}
# Each layout's tensors for one weight, and its config for a list of modules that are skipped with all inside them.
LAYOUTS = {
    "fp8": (
        in_fp8(weight_scale_inv=()),
        lambda skipped: {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": skipped},
    ),
    "compressed-tensors": (
        in_fp8(weight_scale=(1,)),
        lambda skipped: {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_WEIGHTS}},
            "ignore": under(skipped),
        },
    ),
    "modelopt": (
        in_fp8(weight_scale=(), input_scale=()),
        lambda skipped: {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": [f"{each}*" for each in skipped]},
    ),
    "quark": (
        in_fp8(weight_scale=()),
        lambda skipped: {
            "quant_method": "quark",
            "global_quant_config": {"weight": QUARK_WEIGHTS},
            "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
            "exclude": [f"{each}*" for each in skipped],
        },
    ),
    "gptq": (
        GPTQ_PARTS,
        lambda skipped: {"quant_method": "gptq", **INT4, "dynamic": {f"-:{each}.*": {} for each in skipped}},
    ),
    "awq": (
        in_words(lambda rows, columns: (columns, rows // 8)),
        lambda skipped: {"quant_method": "awq", **INT4, "version": "gemm", "modules_to_not_convert": skipped},
    ),
    "auto-round": (
        GPTQ_PARTS,
        lambda skipped: {
            "quant_method": "auto-round",
            **INT4,
            "packing_format": "auto_round:auto_gptq",
            "extra_config": {f"{each}.*": {"bits": 16} for each in skipped},
        },
    ),
}


@pytest.fixture(scope="module")
def mistral3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral3")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"model_type": "mistral", "head_dim": 32, "num_key_value_heads": 2, "vocab_size": 32}
    vision = sizes | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = transformers.Mistral3ForConditionalGeneration(config).bfloat16()
    model.save_pretrained(folder)
    assert {*LOADED_TOWERS, LOADED_DOWN} <= dict(model.named_modules()).keys() and f"{STORED_DOWN}.weight" in load(
        folder
    )
    return folder


def release(parent, layout, tensors, config, is_quantized, skipped):
    parts_of, section = LAYOUTS[layout]
    stored = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight") and is_quantized(name):
            stored |= {name.removesuffix("weight") + last: part for last, part in parts_of(tensor).items()}
        else:
            stored[name] = tensor
    return save(parent, stored, config=config, quantization=section(skipped))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_skip_list_may_have_either_name_of_a_layer(mistral3, tmp_path, layout):
    def errors(is_down_quantized, *skipped):
        def is_quantized(name):
            return name.startswith("language_model") and (is_down_quantized or not name.startswith(STORED_DOWN))

        folder = release(tmp_path, layout, load(mistral3), config_of(mistral3), is_quantized, list(skipped))
        return codes_of(qconvert.verify(folder))

    for rest, down in ([*TOWERS, "language_model.lm_head"], STORED_DOWN), ([*LOADED_TOWERS, "lm_head"], LOADED_DOWN):
        assert errors(True, *rest) == set()
        assert errors(False, *rest, down) == set()
        assert errors(False, *rest) == {"not-ignored"}
        assert errors(True, *rest, down) & {"not-declared", "misfit-part"}


@pytest.mark.parametrize("target", [STORED_DOWN, LOADED_DOWN, r"re:model\.language_model\..*down_proj$"])
def test_a_group_may_target_a_layer_by_either_name(mistral3, tmp_path, target):
    out = quantize(mistral3, tmp_path / "out", scheme="fp8-token", set={STORED_DOWN: "int4-group32"})
    config = config_of(out)
    config["quantization_config"]["config_groups"]["group_1"]["targets"] = [target]
    folder = save(tmp_path, load(out), config=config)
    assert read(folder).weights[f"{STORED_DOWN}.weight"].scheme_name == "int4-group32"
    assert qconvert.verify(folder, mistral3)["passed"]


def test_a_layer_that_is_stored_otherwise_than_its_group_says_fails_under_either_name(mistral3, tmp_path):
    out = quantize(mistral3, tmp_path / "out", scheme="fp8-token")
    config = config_of(out)
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    for target in STORED_DOWN, LOADED_DOWN:
        group = {"targets": [target], "format": "pack-quantized", "weights": int4}
        config["quantization_config"]["config_groups"]["group_1"] = group
        assert not qconvert.verify(save(tmp_path, load(out), config=config))["passed"]


@pytest.mark.parametrize("layout", ["fp8", "compressed-tensors", "modelopt", "quark", "awq"])
@pytest.mark.parametrize("draft", ["mtp.layers.0", "model.layers.3"])
def test_an_unquantized_draft_layer_must_be_excluded(tmp_path, layout, draft):
    tensors = load(TINY_LLAMA)
    last = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.2.")}
    tensors |= {name.replace("model.layers.2", draft): normal(*tensor.shape) for name, tensor in last.items()}
    config = config_of(TINY_LLAMA) | {"num_nextn_predict_layers": 1}
    for skipped, errors in (["lm_head"], {"not-ignored"}), (["lm_head", draft], set()):
        folder = release(tmp_path, layout, tensors, config, lambda name: not name.startswith(draft), skipped)
        assert codes_of(qconvert.verify(folder)) == errors
