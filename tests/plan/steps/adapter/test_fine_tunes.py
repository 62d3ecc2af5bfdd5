"""A merge, loaded from disk, gives the logits of the unmerged PeftModel that was trained."""

import json
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from tests import adapters
from tests.checkpoints import codes_of, editing, editing_json, load
from tests.sweeps import some
from tools.tiny_models import VOCABULARY, save_tiny

SQUARE = {"intermediate_size": 256, "moe_intermediate_size": 256, "intermediate_size_mlp": 256}
BASES = {
    "untied": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "tied llava": ("llava", {"tie_word_embeddings": True}),
    "square gpt_oss": ("gpt_oss", SQUARE),
    "square qwen3_moe": ("qwen3_moe", SQUARE),
    "square llama4_text": ("llama4_text", SQUARE),
    "square granitemoe": ("granitemoe", SQUARE),
}
# A base, the module for plain LoRA, the embedding and the head.
LANGUAGE_MODELS = [
    ("untied", "v_proj", "embed_tokens", "lm_head"),
    ("tied", "v_proj", "embed_tokens", "lm_head"),
    ("gpt2", "c_attn", "wte", "lm_head"),
    ("gpt_neox", "dense", "embed_in", "lm_head"),
    ("gemma3_text", "v_proj", "embed_tokens", "lm_head"),
    ("lfm2", "v_proj", "embed_tokens", "lm_head"),
    ("bert", "value", "word_embeddings", "decoder"),
    ("roberta", "value", "word_embeddings", "decoder"),
    ("modernbert", "Wqkv", "tok_embeddings", "decoder"),
    ("t5", "v", "embed_tokens", "lm_head"),
    ("t5 of transformers 4", "v", "shared", "lm_head"),
    ("t5 1.1", "v", "embed_tokens", "lm_head"),
    ("mt5", "v", "embed_tokens", "lm_head"),
    ("switch_transformers", "v", "embed_tokens", "lm_head"),
    ("bart", "v_proj", "embed_tokens", "lm_head"),
    ("m2m_100", "v_proj", "shared", "lm_head"),
    ("whisper", "v_proj", "embed_tokens", "proj_out"),
    ("llava", "v_proj", "embed_tokens", "lm_head"),
    ("tied llava", "v_proj", "embed_tokens", "lm_head"),
    ("gemma3", "v_proj", "embed_tokens", "lm_head"),
    ("qwen2_vl", "v_proj", "embed_tokens", "lm_head"),
]
ENCODER_DECODERS = ("t5", "mt5", "switch_transformers", "bart", "m2m_100")


def settings_for(layer, embedding, head):
    """`tokens` is how many are added to the vocabulary before training."""
    plain = {"target_modules": [layer]}
    tying = {"ensure_weight_tying": True}
    return {
        "lora on the head": {"target_modules": [head]},
        "lora on the embedding": {"target_modules": [embedding]},
        "lora on both": {"target_modules": [embedding, head]},
        "lora kept tied": {"target_modules": [embedding, head]} | tying,
        "dora kept tied": {"target_modules": [embedding, head], "use_dora": True} | tying,
        "head saved": plain | {"modules_to_save": [head]},
        "embedding saved": plain | {"modules_to_save": [embedding]},
        "saved and kept tied": plain | {"modules_to_save": [embedding, head]} | tying,
        "one of each": {"target_modules": [embedding], "modules_to_save": [head], "use_rslora": True},
        "biases": plain | {"bias": "all", "save_embedding_layers": True},
        "trainable tokens": plain | {"trainable_token_indices": [4, 3]},
        "added tokens": plain | {"tokens": 8, "save_embedding_layers": True},
        "fewer tokens": plain | {"tokens": -8, "save_embedding_layers": True},
        "added and saved": plain | {"tokens": 8, "save_embedding_layers": True, "modules_to_save": [embedding, head]},
        "added and trainable": plain
        | {"tokens": 3, "save_embedding_layers": True, "trainable_token_indices": [3, VOCABULARY + 1]},
    }


SWEEP = {
    f"{base}, {name}": (base, settings)
    for base, *modules in LANGUAGE_MODELS
    for name, settings in settings_for(*modules).items()
    if not (name == "fewer tokens" and base in ("llava", "tied llava", "gemma3"))  # the last token is the image's
    if not (name == "saved and kept tied" and base.startswith(ENCODER_DECODERS))  # PEFT's own model then fails
}
V, ALL = {"target_modules": ["v_proj"]}, {"target_modules": "all-linear"}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DOWN = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
NEW_TOKENS = {"tokens": 2, "save_embedding_layers": False, "trainable_token_indices": [3, VOCABULARY + 1, VOCABULARY]}
SWEEP |= {
    "tokens for each table": ("tied", V | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}}),
    "tokens, and lora on the head": ("tied", {"target_modules": ["lm_head"], "trainable_token_indices": [3]}),
    "tokens of the head alone": ("tied", V | {"trainable_token_indices": {"lm_head": [3]}}),
    "gaussian": ("untied", V | {"init_lora_weights": "Gaussian"}),
    "orthogonal": ("untied", V | {"init_lora_weights": "orthogonal"}),
    "excluded modules": ("untied", ALL | {"exclude_modules": r".*\.1\.mlp.*"}),
    "a text model out of a wrapper": ("qwen3_5", ALL | {"as": "CausalLM"}),
    "a text model's head": ("qwen3_5", {"target_modules": ["lm_head", "embed_tokens"], "as": "CausalLM"}),
    "qwen3_5_moe, all": ("qwen3_5_moe", ALL),
    "phi3, fused": ("phi3", ALL | {"use_dora": True}),
    "new tokens alone": ("tied", V | NEW_TOKENS),
    "some layers": ("untied", V | {"layers_to_transform": [0]}),
    "velora": ("untied", V | {"velora_config": {}}),
    "monteclora": ("untied", V | {"monteclora_config": {}}),
    "mica": ("untied", V | {"init_lora_weights": "mica"}),
    "nora": ("untied", V | {"init_lora_weights": "nora"}),
    "lora_bias beside a bias": ("qwen2", V | {"lora_bias": True, "bias": "all"}),
    "lora_bias on every layer": ("untied", ALL | {"lora_bias": True}),
    "all of a wrapper": ("gemma3", ALL | {"modules_to_save": ["multi_modal_projector"]}),
    "a renamed tower": ("vit", ALL),
    "a parameter of a layer": (
        "tied",
        {"target_modules": [], "target_parameters": ["q_proj.weight", "lm_head.weight"]},
    ),
    **{
        f"replicated {base}": (base, ALL | {"layer_replication": [[1, 2], [0, 2]]})
        for base in ("mistral", "qwen2", "qwen3", "gemma", "phi", "phi3", "mixtral")
    },
    "replicated bert": ("bert", {"target_modules": ["value"], "layer_replication": [[0, 2], [1, 2]]}),
    "mixtral, all": ("mixtral", ALL),
    "deepseek, all": ("deepseek_v3", ALL),
    "jetmoe": ("jetmoe", {"target_modules": [], "target_parameters": ["input_linear.weight", "output_linear.weight"]}),
    "experts by pattern": ("qwen3_moe", STACKS | {"rank_pattern": {"experts.down_proj": 2}, "use_rslora": True}),
    **{f"{base}, stacks": (base, STACKS) for base in ("qwen3_moe", "granitemoe", "llama4_text", "qwen3_vl_moe")},
    **{f"{base}, down": (base, DOWN) for base in BASES if base.startswith("square")},
    "a token classifier": (
        "bert",
        {"target_modules": ["value"], "task_type": "TOKEN_CLS", "as": "TokenClassification"},
    ),
    "answers": ("roberta", {"target_modules": ["value"], "task_type": "QUESTION_ANS", "as": "QuestionAnswering"}),
    "an encoder's classifier": ("roberta", ALL | {"task_type": "SEQ_CLS", "as": "SequenceClassification"}),
    "a wrapper's classifier": ("gemma3", V | {"task_type": "SEQ_CLS", "as": "SequenceClassification"}),
    "new classes": ("vit", ALL | {"modules_to_save": ["classifier"], "as": "ImageClassification"}),
    "a classifier with added tokens": (
        "tied",
        V | {"task_type": "SEQ_CLS", "as": "SequenceClassification", "tokens": 2, "modules_to_save": ["embed_tokens"]},
    ),
    "a reward model": ("untied", V | {"task_type": "SEQ_CLS", "as": "SequenceClassification"}),
    "lora_bias": ("untied", V | {"lora_bias": True}),
    "gpt_oss, stacks": ("gpt_oss", STACKS),
    "replicated": ("tied", V | {"layer_replication": [[0, 2], [1, 2]]}),
}
ALWAYS = [
    *("tied, added and saved", "tied, lora on the head", "tied, lora on both", "tied, added and trainable"),
    *("t5 of transformers 4, head saved", "bart, head saved", "a reward model", "lora_bias", "replicated"),
    *("mixtral, all", "gpt_oss, stacks", "new tokens alone", "tied, lora kept tied", "m2m_100, head saved"),
]
QUANTIZED = [
    *("tied, added and trainable", "lora_bias", "qwen3_moe, stacks", "gpt_oss, stacks", "granitemoe, stacks"),
    *("llama4_text, stacks", "qwen3_vl_moe, stacks", "jetmoe", "mixtral, all", "square granitemoe, down"),
    *("gpt2, dora kept tied", "t5, head saved", "bart, added tokens", "a reward model", "replicated"),
]


@pytest.fixture(scope="module")
def base_named(tmp_path_factory):
    @cache
    def build(name):
        model_type, changes = BASES.get(name, (name.split()[0], {}))
        folder = save_tiny(model_type, tmp_path_factory.mktemp("base"), torch.float32, **changes)
        if name.startswith("t5 "):
            with editing_json(folder / "config.json") as config:
                del config["scale_decoder_outputs"]
                config |= {"tie_word_embeddings": name != "t5 1.1", "transformers_version": "4.46.0"}
        if name == "t5 1.1":
            tensors = load_file(folder / "model.safetensors")
            tensors["lm_head.weight"] = torch.randn_like(tensors["shared.weight"]) / 16
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return build


def train(base, folder, settings):
    settings = dict(settings)
    if task := settings.pop("as", None):
        labels = {"num_labels": 3} if task.endswith("Classification") else {}
        auto = getattr(transformers, f"AutoModelFor{task}")
        model = auto.from_pretrained(base, **labels, ignore_mismatched_sizes=True)
    else:
        model = adapters.load(base)
    if tokens := settings.pop("tokens", 0):
        model.resize_token_embeddings(VOCABULARY + tokens, mean_resizing=False)
    trained = adapters.train(model, folder, 0.05, **settings)
    if "layer_replication" in settings and getattr(model.config, "layer_types", None):  # PEFT leaves it too short
        model.config.layer_types = model.config.layer_types[:1] * model.config.num_hidden_layers
    return trained


def assert_same_outputs(folder, trained):
    wanted = adapters.outputs(trained)
    torch.testing.assert_close(adapters.outputs(adapters.load(folder)), wanted, rtol=0, atol=2e-4 * wanted.abs().max())


@pytest.mark.parametrize("case", [*ALWAYS, *some([case for case in SWEEP if case not in ALWAYS], 4, "fine-tunes")])
def test_the_merge_is_the_trained_model(base_named, tmp_path, case):
    base, adapter, out = base_named(SWEEP[case][0]), tmp_path / "adapter", tmp_path / "out"
    trained = train(base, adapter, SWEEP[case][1])
    assert not codes_of(qconvert.convert(base, adapter=adapter, output=out))
    assert_same_outputs(out, trained)
    assert not codes_of(qconvert.verify(out, base, adapter=adapter))


@pytest.mark.parametrize("case", [*QUANTIZED[:4], *some(QUANTIZED[4:], 2, "quantized fine-tunes")])
def test_quantizing_with_the_adapter_is_quantizing_the_merge(base_named, tmp_path, case):
    """The bases are in FP32, so the merge on disk is not rounded."""
    base, adapter = base_named(SWEEP[case][0]), tmp_path / "adapter"
    train(base, adapter, SWEEP[case][1])
    qconvert.convert(base, adapter=adapter, output=tmp_path / "merged")
    layout = "dense" if case.startswith(("jetmoe", "gpt2")) else None  # transformers loads these in no other
    qconvert.quantize(tmp_path / "merged", "int8-row", layout=layout, output=tmp_path / "two")
    record = qconvert.quantize(base, "int8-row", layout=layout, adapter=adapter, output=tmp_path / "one")
    assert record["passed"] and record["summary"]["relative_error"] > 0
    torch.testing.assert_close(load(tmp_path / "one"), load(tmp_path / "two"), rtol=0, atol=0)
    one, two = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("one", "two"))
    assert one == two
    assert not codes_of(qconvert.verify(tmp_path / "one", base, adapter=adapter))


def test_an_adapter_of_the_bare_model_fits_the_language_model(base_named, tmp_path):
    base = base_named("tied")
    body = transformers.AutoModel.from_pretrained(base)
    trained = adapters.train(body, tmp_path / "adapter", 0.05, task_type="FEATURE_EXTRACTION", **ALL)
    assert qconvert.convert(base, adapter=tmp_path / "adapter", output=tmp_path / "out")["passed"]
    merged = transformers.AutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(adapters.outputs(merged), adapters.outputs(trained), rtol=0, atol=1e-3)


def test_factors_that_peft_keeps_tied_leave_the_model_tied(base_named, tmp_path):
    base, adapter = base_named("tied"), tmp_path / "adapter"
    train(base, adapter, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "r": 4, "lora_alpha": 8})
    qconvert.convert(base, adapter=adapter, output=tmp_path / "out")
    factors = load(adapter)
    a, b = (factors[f"base_model.model.model.embed_tokens.lora_embedding_{part}"] for part in "AB")
    wanted = load(base)["model.embed_tokens.weight"] + 2 * (b @ a).T
    torch.testing.assert_close(load(tmp_path / "out")["model.embed_tokens.weight"], wanted)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


def test_an_untied_bart_needs_an_embedding_for_each_stack(base_named, tmp_path):
    train(base_named("bart"), tmp_path / "adapter", SWEEP["bart, head saved"][1])
    qconvert.convert(base_named("bart"), adapter=tmp_path / "adapter", output=tmp_path / "out")
    lost = {"model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"}
    with editing(tmp_path / "out") as tensors:
        for name in lost:
            del tensors[name]
    findings = qconvert.verify(tmp_path / "out")["findings"]
    assert {finding["subject"] for finding in findings if finding["code"] == "missing-tensor"} == lost
