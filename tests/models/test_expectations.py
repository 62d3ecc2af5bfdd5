"""What engines expect of a checkpoint, on files made by hand, through the public verbs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
UP = "model.layers.0.mlp.up_proj"


def matrix(*shape, amax=1.0):
    values = torch.randn(shape or (32, 64), generator=torch.Generator().manual_seed(sum(shape)))
    return (values / values.abs().max() * amax).bfloat16()


def save(folder, *shards, config=LLAMA):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    if len(shards) == 1:
        files = ["model.safetensors"]
    else:
        index = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    for file, shard in zip(files, shards, strict=True):
        save_file(shard, folder / file)
    return folder


@pytest.fixture
def convert(tmp_path):
    """Gives the output's tensors and its quantization config. The output is `tmp_path / "out"`."""

    def run(*shards, scheme="fp8-token", config=LLAMA, **options):
        out = tmp_path / "out"
        qconvert.quantize(save(tmp_path / "in", *shards, config=config), scheme, output=out, device="cpu", **options)
        tensors = {name: tensor for file in out.glob("*.safetensors") for name, tensor in load_file(file).items()}
        return tensors, json.loads((out / "config.json").read_text()).get("quantization_config")

    return run


def codes_of(record):
    return {finding["code"] for finding in record["findings"]}


@pytest.mark.parametrize(("scheme", "scale"), [("nvfp4", "weight_global_scale"), ("fp8-tensor", "weight_scale")])
def test_a_fused_set_has_one_scale_across_shards_and_without_some_members(convert, scheme, scale):
    sets = {
        "layers.0.attn": {"q_proj": 1, "k_proj": 2, "v_proj": 4},
        "layers.1.attn": {"q_proj": 1, "k_proj": 2},
        "layers.1.mlp.experts.0": {"gate_proj": 8, "up_proj": 1},
        "layers.1.mlp.experts.1": {"gate_proj": 0.25, "up_proj": 0.5},
    }
    shards = [{}, {}, {}]
    for parent, members in sets.items():
        for shard, (leaf, amax) in zip(shards, members.items(), strict=False):
            shard[f"{parent}.{leaf}.weight"] = matrix(amax=amax)
    tensors, _ = convert(*shards, scheme=scheme, layout="compressed-tensors", scale_rule="max")
    for parent, members in sets.items():
        amax = max(members.values())
        (shared,) = {tensors[f"{parent}.{leaf}.{scale}"].item() for leaf in members}
        assert shared == pytest.approx(2688 / amax if scheme == "nvfp4" else amax / 448, rel=0.01)


def test_stacked_experts_are_quantized_with_a_scale_for_each_output(convert):
    gate_up = matrix(2, 96, 64)
    tensors, _ = convert({"l.0.experts.gate_up_proj": gate_up, "l.0.experts.down_proj": matrix(2, 64, 48)})
    expected = gate_up[1, 48:].float().abs().amax(1, keepdim=True) / 448
    assert torch.equal(tensors["l.0.experts.1.up_proj.weight_scale"], expected.bfloat16())
    assert all(tensor.ndim == 2 for tensor in tensors.values())


@pytest.mark.parametrize(
    "stacks",
    [
        {"l.0.experts.gate_up_proj": (2, 64, 64)},
        {"l.0.moe.input_linear.weight": (2, 96, 64), "l.0.moe.output_linear.weight": (2, 64, 40)},
        {"l.0.ffn.experts.mlp.w1": (128, 64)},
    ],
)
def test_stacks_that_cannot_be_split_are_refused_not_passed_over(convert, stacks):
    with pytest.raises(qconvert.InputError, match=r"l\.0\..*--skip"):
        convert({f"{UP}.weight": matrix(), **{name: matrix(*shape) for name, shape in stacks.items()}})


def test_what_is_no_linear_layer_and_draft_layers_are_kept_bit_for_bit(convert):
    kept = {
        "model.layers.0.mlp.experts.down_proj_bias": matrix(),
        "model.layers.0.mlp.gate.weight": matrix(),
        "model.embed_tokens.weight": matrix(),
        "model.layers.0.LayerNorm.weight": matrix(),
        "model.layers.0.conv.weight": matrix(32, 64, 3),
        "model.layers.0.attn.relative_attention_bias.weight": matrix(),
        "mtp.layers.0.mlp.up_proj.weight": matrix(),
        "mtp.layers.0.mlp.experts.gate_up_proj": matrix(2, 96, 64),
        "mtp.layers.0.mlp.experts.down_proj": matrix(2, 64, 48),
    }
    tensors, config = convert({f"{UP}.weight": matrix(), **kept})
    assert tensors.keys() - kept.keys() == {f"{UP}.weight", f"{UP}.weight_scale"}
    assert all(torch.equal(tensors[name], tensor) for name, tensor in kept.items())
    assert {"model.layers.0.mlp.gate", "mtp.layers.0.mlp.up_proj"} <= set(config["ignore"])


def test_a_tied_head_that_no_file_holds_is_ignored(convert):
    _, config = convert({f"{UP}.weight": matrix()}, config=LLAMA | {"tie_word_embeddings": True})
    assert config["ignore"] == ["lm_head"]


def test_conv1d_is_rounded_along_its_inputs(convert):
    weight = matrix(32, 96) * 2.0 ** -(torch.arange(96) % 12).bfloat16()  # a stored column is an output
    tensors, _ = convert({"h.0.attn.c_attn.weight": weight}, scheme="int8-row", layout="dense", config={"n": 1})
    errors = (tensors["h.0.attn.c_attn.weight"] - weight).float().norm(dim=0) / weight.float().norm(dim=0)
    assert 0 < errors.max() < 0.02


@pytest.mark.parametrize("module", ["lm_head", "model.layers.0.mlp.down_proj"])
def test_verify_fails_if_a_dense_layer_or_a_tied_head_is_not_ignored(convert, tmp_path, module):
    convert({f"{UP}.weight": matrix(), "model.layers.0.mlp.down_proj.weight": matrix()}, skip=["*down_proj"])
    assert qconvert.verify(tmp_path / "out")["passed"]
    config = json.loads((tmp_path / "out/config.json").read_text())
    config["quantization_config"]["ignore"].remove(module)
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    record = qconvert.verify(tmp_path / "out")
    assert not record["passed"]
    assert "not-ignored" in codes_of(record)


def test_verify_fails_if_an_expert_lacks_a_companion(convert, tmp_path):
    tensors, _ = convert({f"l.0.experts.{index}.up_proj.weight": matrix() for index in range(3)}, scheme="nvfp4")
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if "1.up_proj.weight_global" not in name}
    save_file(tensors, tmp_path / "out/model.safetensors")
    record = qconvert.verify(tmp_path / "out")
    assert not record["passed"]
    assert "missing-part" in codes_of(record)


def test_weight_only_nvfp4_declares_no_activations(convert):
    _, config = convert({f"{UP}.weight": matrix()}, scheme="nvfp4")
    assert [group["input_activations"] for group in config["config_groups"].values()] == [None]


def test_weight_only_nvfp4_is_w4a16_to_modelopt(convert):
    _, config = convert({f"{UP}.weight": matrix()}, scheme="nvfp4", layout="modelopt")
    assert config["quant_algo"] == "W4A16_NVFP4"


@pytest.mark.parametrize(("pattern", "complaint"), [("*.no_such_proj", "no_such_proj"), ("*", "Nothing")])
def test_a_pattern_that_matches_nothing_or_everything_is_an_error(convert, pattern, complaint):
    with pytest.raises(qconvert.InputError, match=complaint):
        convert({f"{UP}.weight": matrix()}, skip=[pattern])


def test_a_diffusers_pipeline_has_its_denoiser_rounded_and_the_rest_copied(tmp_path):
    source, out = tmp_path / "pipeline", tmp_path / "out"
    tensors = {"transformer_blocks.0.attn.to_q.weight": matrix(), "x_embedder.weight": matrix()}
    for part, name in (("transformer", "FluxTransformer2DModel"), ("vae", "AutoencoderKL")):
        (source / part).mkdir(parents=True)
        (source / part / "config.json").write_text(json.dumps({"_class_name": name}))
        save_file(tensors, source / part / "diffusion_pytorch_model.safetensors")
    (source / "model_index.json").write_text(json.dumps({"transformer": [], "vae": []}))
    planned = qconvert.quantize(source, "fp8-token", output=out, dry_run=True)["loads"][0]
    assert (planned["loads"], "--target diffusers" in planned["reason"]) == (False, True)
    assert qconvert.quantize(source, "fp8-token", output=out, layout="dense", device="cpu")["loads"][0]["loads"]
    for part, changed in (("transformer", [True, False]), ("vae", [False, False])):
        stored = load_file(out / part / "diffusion_pytorch_model.safetensors")
        assert [not torch.equal(stored[name], tensor) for name, tensor in tensors.items()] == changed
