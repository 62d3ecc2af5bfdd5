import random

import pytest

from qconvert.models.model import Model
from qconvert.models.roles import Role
from qconvert.models.stacks import Stacking

SQUARE = (64, 64)
BODY = {"model.layers.0.self_attn.q_proj.weight": SQUARE}
LLAMA = {"model_type": "llama", "vocab_size": 1000}


def role_of(module, config=LLAMA, shape=SQUARE, beside=BODY):
    return Model(config, {f"{module}.weight": shape, **beside}).role(f"{module}.weight")


ROLES = {
    Role.LINEAR: "model.layers.3.mlp.gate_proj model.layers.0.mlp.experts.7.w2 encoder.layer.0.output.dense"
    " model.layers.0.mlp.shared_experts.up_proj backbone.layers.0.mixer.in_proj"
    " decoder.block.0.layer.2.DenseReluDense.wo roberta_prelayernorm.encoder.layer.0.attention.self.key",
    Role.EMBEDDING: "model.embed_tokens transformer.wte shared embeddings.token_type_embeddings backbone.embeddings"
    " tok_embeddings encoder.block.0.layer.0.SelfAttention.relative_attention_bias vision_tower.position_embedding",
    Role.HEAD: "lm_head language_model.lm_head embed_out output score classifier.dense cls.predictions.decoder",
    Role.ROUTER: "model.layers.0.mlp.gate model.layers.0.mlp.router.classifier model.layers.0.mlp.shared_expert_gate",
    Role.VISION: "visual.blocks.0.attn.qkv model.vision_tower.layers.0.fc1 multi_modal_projector.linear_1 mlp1.1"
    " audio_tower.layers.0.fc1 model.connector.modality_projection.proj",
    Role.DRAFT: "mtp.fc mtp.layers.0.self_attn.q_proj model.mtp_layers.0.mlp.experts.1.up_proj",
    Role.SENSITIVE: "backbone.layers.0.mixer.dt_proj model.layers.0.linear_attn.in_proj_a",
    Role.OUTER: "pooler.dense embeddings_project",
    Role.OTHER: "model.layers.0.self_attn.q_norm encoder.layer.0.output.LayerNorm h.0.ln_1",
}


@pytest.mark.parametrize(("module", "role"), [(name, role) for role, names in ROLES.items() for name in names.split()])
def test_a_matrix_gets_its_role_from_its_name(module, role):
    assert role_of(module) is role


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj_bias", (4, 128)),
        ("backbone.layers.0.mixer.conv1d.weight", (64, 1, 4)),
        ("backbone.layers.0.mixer.A_log", SQUARE),
        ("blocks.0.proj.weight", (64, 64, 1, 1)),
        ("blocks.0.attn.in_proj_weight", (192, 64)),
    ],
)
def test_biases_convolutions_and_bare_parameters_are_never_linear(name, shape):
    assert Model(LLAMA, {name: shape}).role(name) is Role.OTHER


def test_an_embedding_under_any_name_is_known_by_its_rows():
    assert role_of("transformer.lookup", shape=(1000, 64)) is Role.EMBEDDING
    assert role_of("model.layers.0.mlp.up_proj", shape=(1000, 64)) is Role.LINEAR


def test_a_matrix_with_a_bias_is_no_embedding():
    assert role_of("model.x_embedder", beside=BODY | {"model.x_embedder.bias": (64,)}) is Role.OUTER


@pytest.mark.parametrize(
    ("config", "role"),
    [
        ({"model_type": "llama"}, Role.HEAD),
        ({"model_type": "llama", "tie_word_embeddings": True}, Role.TIED_HEAD),
        ({"model_type": "gemma2"}, Role.TIED_HEAD),
        ({"model_type": "gemma2", "tie_word_embeddings": False}, Role.HEAD),
        ({"model_type": "llava", "text_config": {"tie_word_embeddings": True}}, Role.TIED_HEAD),
        ({"model_type": "homemade"}, Role.TIED_HEAD),
    ],
)
def test_a_head_is_tied_by_the_config_or_by_the_architectures_default(config, role):
    assert role_of("lm_head", config) is role


@pytest.mark.parametrize(
    ("model_type", "built", "stored", "needed"),
    [
        ("llama", "LlamaForCausalLM", [], ["lm_head"]),
        ("gpt2", "GPT2LMHeadModel", [], ["lm_head"]),
        ("whisper", "WhisperForConditionalGeneration", [], ["proj_out"]),
        ("llama", "LlamaForCausalLM", ["lm_head"], []),
        ("llama", "LlamaModel", [], []),
        ("gpt_neox", "GPTNeoXForCausalLM", ["embed_out"], []),
        ("biogpt", "BioGptForCausalLM", [], ["output_projection"]),
        ("homemade", "HomemadeForCausalLM", [], []),
    ],
)
def test_only_a_head_that_the_class_surely_builds_is_needed(model_type, built, stored, needed):
    model = Model({"model_type": model_type, "architectures": [built]}, BODY | {f"{m}.weight": SQUARE for m in stored})
    assert model.needed_heads == needed
    assert set(needed) <= set(model.absent_heads)


def test_layers_numbered_past_the_model_are_drafts():
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    names = [f"model.layers.{index}.mlp.experts.5.up_proj.weight" for index in (1, 2)]
    model = Model(config, dict.fromkeys(names, SQUARE))
    assert [model.role(name) for name in names] == [Role.LINEAR, Role.DRAFT]


def test_conv1d_is_known_by_type_by_an_inner_type_or_by_shape_alone():
    assert role_of("h.0.mlp.c_proj", {"model_type": "gpt2"}) is Role.CONV1D
    assert role_of("decoder.h.0.mlp.c_proj", {"model_type": "x", "decoder": {"model_type": "gpt2"}}) is Role.CONV1D
    assert role_of("h.0.mlp.c_proj", {}, beside={"h.0.attn.c_attn.weight": (64, 192)}) is Role.CONV1D
    assert role_of("h.0.mlp.c_proj", {}, beside={"h.0.attn.c_attn.weight": (192, 64)}) is Role.LINEAR


def test_a_tower_that_is_the_whole_model_is_quantized():
    assert role_of("vision_model.layers.0.fc1", {"model_type": "clip_vision_model"}, beside={}) is Role.LINEAR


@pytest.mark.parametrize("module", ["layer", "blocks.0.fc", "net.2", "anything"])
def test_a_file_with_no_config_has_its_ordinary_matrices_quantized(module):
    assert role_of(module, {}) is Role.LINEAR
    assert Model({}, BODY).notes == []


def test_an_unknown_architecture_gets_only_the_usual_names_and_a_note():
    config = {"model_type": "homemade"}
    assert role_of("blocks.0.attn.q_proj", config) is Role.LINEAR
    assert role_of("blocks.0.memory", config) is Role.UNKNOWN
    assert "homemade" in Model(config, BODY).notes[0]
    assert Model(LLAMA, BODY).notes == []


def test_a_single_file_diffusion_model_has_only_its_denoisers_blocks_quantized():
    roles = {
        "model.diffusion_model.double_blocks.0.img_attn.qkv": Role.LINEAR,
        "model.diffusion_model.single_blocks.0.linear2": Role.LINEAR,
        "model.diffusion_model.input_blocks.1.1.proj_out": Role.LINEAR,
        "model.diffusion_model.double_blocks.0.img_mod.lin": Role.SENSITIVE,
        "model.diffusion_model.img_in": Role.OUTER,
        "model.diffusion_model.final_layer.linear": Role.OUTER,
        "text_encoders.clip_l.transformer.layers.0.mlp.fc1": Role.BUNDLED,
    }
    model = Model({}, {f"{module}.weight": SQUARE for module in roles})
    assert {module: model.role(f"{module}.weight") for module in roles} == roles


@pytest.mark.parametrize(
    ("model_type", "gate_up", "down", "stacking"),
    [
        ("qwen3_moe", (4, 128, 64), (4, 64, 64), Stacking.PLAIN),
        ("llama4_text", (4, 64, 128), (4, 64, 64), Stacking.TRANSPOSED),
        ("llama4_text", (4, 64, 64), (4, 32, 64), Stacking.TRANSPOSED),
        ("gpt_oss", (4, 64, 128), (4, 64, 64), Stacking.INTERLEAVED),
        ("qwen3_moe", (4, 64, 64), (4, 64, 64), None),
    ],
)
def test_a_pair_of_stacks_shows_its_axes_even_when_one_is_square(model_type, gate_up, down, stacking):
    shapes = {"l.0.experts.gate_up_proj": gate_up, "l.0.experts.down_proj": down}
    model = Model({"model_type": model_type}, shapes)
    assert {(model.role(name), model.stacking(name)) for name in shapes} == {(Role.STACKED_EXPERTS, stacking)}


def test_a_config_with_any_kind_of_value_anywhere_still_gives_roles():
    keys = "model_type architectures vocab_size num_hidden_layers num_nextn_predict_layers tie_word_embeddings dtype"
    shapes = BODY | {"lookup.weight": SQUARE, "lm_head.weight": SQUARE}
    rng = random.Random(0)

    def value(depth):
        nested = [{key: value(depth - 1) for key in (*keys.split(), "text_config")}] if depth else []
        return rng.choice([None, True, -1, 64, 1.5, "", "llama", [], [{}], {}, *nested * 10])

    for _ in range(200):
        model = Model({key: value(1) for key in (*keys.split(), "text_config", "decoder")}, shapes)
        assert all(isinstance(model.role(name), Role) for name in shapes)
        assert set(model.needed_heads) <= set(model.absent_heads)
        assert model.loader_names(["lm_head"])[0] == "lm_head"
