"""bitsandbytes' own files, against its own decoder."""

import pytest
import torch
import transformers
from bitsandbytes import functional

import qconvert
from tests import adapters
from tests.checkpoints import codes_of, editing, normal, relative_error
from tests.layouts.files import FOREIGN, assert_same_bytes, decode, load, problems, quantize, save

LLAMA = FOREIGN / "dense-llama"
QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # the library compiles its code for odd shapes, which takes long
        yield


def saved_by_transformers(source, folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "block"), [((300, 128), 64), ((173, 100), 64), ((7, 33), 128), ((3, 40, 64), 32)])
def test_four_bits_decode_exactly_even_where_blocks_cross_rows(tmp_path, monkeypatch, kind, nested, shape, block):
    monkeypatch.setattr("qconvert.backends.base.Backend.tile_values", 1000)
    weight = normal(*shape, dtype=torch.float32)
    codes, state = functional.quantize_4bit(weight, blocksize=block, compress_statistics=nested, quant_type=kind)
    tensors = {"a.weight": codes} | {f"a.weight.{key}": each for key, each in state.as_dict(packed=True).items()}
    expected = functional.dequantize_4bit(codes, state)
    assert torch.equal(decode(save(tmp_path, tensors))["a.weight"], expected.view(shape))


def test_llm_int8_decodes_exactly(tmp_path):
    codes, scales, _ = functional.int8_vectorwise_quant(normal(70, 96, dtype=torch.float16))
    tensors = {"a.weight": codes, "a.SCB": scales, "a.weight_format": torch.tensor(0, dtype=torch.uint8)}
    assert torch.equal(decode(save(tmp_path, tensors))["a.weight"], functional.int8_vectorwise_dequant(codes, scales))
    with pytest.raises(qconvert.InputError, match="tiles of one GPU generation"):
        qconvert.inspect(save(tmp_path, tensors | {"a.weight_format": torch.tensor(2, dtype=torch.uint8)}))


@pytest.mark.parametrize(
    "settings", [QLORA, {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, {"load_in_8bit": True}]
)
def test_a_saved_model_passes_against_its_source_and_is_resharded_as_it_is(tmp_path, settings):
    saved_by_transformers(LLAMA, folder := tmp_path / "bnb", **settings)
    record = qconvert.verify(folder, LLAMA)
    assert record["passed"] and record["summary"]["layout"] == "bitsandbytes", record["findings"]
    assert 0.003 < record["summary"]["relative_error"] < 0.15
    assert_same_bytes(quantize(folder, tmp_path / "out", max_shard_size="8KB"), folder)


def test_conv1d_layers_come_back_the_way_round_that_gpt2_has_them(tmp_path):
    config = transformers.GPT2Config(vocab_size=32, n_embd=64, n_layer=1, n_head=2, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(source := tmp_path / "gpt2")
    saved_by_transformers(source, tmp_path / "bnb", **QLORA)
    found = decode(tmp_path / "bnb")
    for name in ("transformer.h.0.attn.c_proj.weight", "transformer.h.0.mlp.c_fc.weight"):
        assert relative_error(load(source)[name], found[name]) < 0.12


def test_a_qlora_base_and_its_adapter_become_a_release_in_one_pass(tmp_path):
    base = saved_by_transformers(LLAMA, tmp_path / "base", **QLORA).dequantize(torch.bfloat16)
    base.save_pretrained(tmp_path / "decoded")
    adapters.save_adapter(LLAMA, adapter := tmp_path / "adapter", r=4, target_modules="all-linear")
    expected = adapters.merged(tmp_path / "decoded", adapter).state_dict()
    assert qconvert.convert(tmp_path / "base", adapter=adapter, output=tmp_path / "bf16")["passed"]
    quantize(tmp_path / "base", tmp_path / "fp8", scheme="fp8-token", adapter=adapter)
    for found, limit in ((load(tmp_path / "bf16"), 0.004), (decode(tmp_path / "fp8"), 0.035)):
        assert max(relative_error(expected[name], each) for name, each in found.items()) < limit


@pytest.mark.parametrize("last", ["absmax", "quant_map", "nested_absmax", "quant_state.bitsandbytes__nf4"])
def test_a_missing_part_is_named(tmp_path, last):
    saved_by_transformers(LLAMA, folder := tmp_path / "bnb", **QLORA)
    with editing(folder) as tensors:
        del tensors[name := f"model.layers.0.mlp.up_proj.weight.{last}"]
    assert codes_of(qconvert.verify(folder)) == {"missing-part"} and problems(folder).startswith(name)
