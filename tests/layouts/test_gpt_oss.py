"""gpt-oss experts, against transformers' decoder."""

import pytest
import torch

import qconvert
from tests.layouts.files import assert_same, decode, exponents, fp4_values, load, powers, quantize, raw, save, scaled
from tools.tiny_models import save_tiny

BLOCKS, SCALES = raw(2, 64, 2, 16), exponents(2, 64, 2)
TENSORS = {"mlp.experts.down_proj_blocks": BLOCKS, "mlp.experts.down_proj_scales": SCALES}


@pytest.mark.parametrize("quantization", [{"quant_method": "mxfp4"}, None])
def test_square_experts_are_transposed_exactly_once(quantization, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = convert_moe_packed_tensors(BLOCKS, SCALES)
    assert not torch.equal(expected, expected.mT)
    assert_same(decode(save(tmp_path, TENSORS, quantization=quantization)), {"mlp.experts.down_proj": expected})


def test_openais_own_release_is_not_transposed(tmp_path):
    path = save(tmp_path, {"mlp.mlp2_weight.blocks": BLOCKS, "mlp.mlp2_weight.scales": SCALES})
    assert_same(decode(path), {"mlp.mlp2_weight": scaled(fp4_values(BLOCKS.flatten(-2)), powers(SCALES), 1, 32)})


def test_like_packs_dense_experts_back_into_the_same_values(tmp_path):
    template = save(tmp_path, TENSORS, quantization={"quant_method": "mxfp4"})
    values = decode(template)
    output = quantize(save(tmp_path, values, config={"model_type": "gpt_oss"}), tmp_path / "like", like=template)
    assert {name: tensor.shape for name, tensor in load(output).items()} == {n: t.shape for n, t in TENSORS.items()}
    assert_same(decode(output), values)


def test_mxfp4_alone_gives_the_form_that_transformers_loads(tmp_path):
    from transformers import GptOssForCausalLM, Mxfp4Config

    save_tiny("gpt_oss", source := tmp_path / "model")
    record = qconvert.quantize(source, "mxfp4", target=["vllm", "transformers"], output=tmp_path / "out")
    assert record["passed"] and record["summary"]["layout"] == "gpt-oss"
    assert not qconvert.verify(tmp_path / "out", source)["findings"]
    qconvert.quantize(source, "mxfp4", layout="dense", skip=["*.self_attn"], output=tmp_path / "dense")
    found = GptOssForCausalLM.from_pretrained(tmp_path / "out", quantization_config=Mxfp4Config(dequantize=True))
    wanted = GptOssForCausalLM.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    with pytest.raises(qconvert.InputError, match="takes all experts"):
        qconvert.quantize(source, "mxfp4", layout="gpt-oss", skip=["*.layers.0"], dry_run=True)
