"""What a merge takes from the adapter's folder beside the weights, and which adapters belong on which base."""

import json
import shutil
from random import Random

import pytest
import torch
import transformers
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file

import qconvert
from qconvert import InputError
from qconvert.inputs.adapter_folder import open_adapter
from qconvert.layouts.common.expressions import Pattern
from qconvert.plan.steps.adapter.lora_config import Setting
from qconvert.plan.steps.adapter.right_base import are_relatives
from tests import adapters
from tests.checkpoints import TINY_LLAMA, codes_of, editing, editing_json, load, shard_bytes
from tests.stand_in_hub import serving
from tools.tiny_models import save_tiny

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
CHAT = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for turn in messages %}<|turn|>{{ turn.content }}<|end|>{% endfor %}"
OLD_TEMPLATE = "{% for turn in messages %}old {{ turn.content }}{% endfor %}"


def document(path):
    return json.loads(path.read_text())


def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def merge(base, adapter, output):
    record = qconvert.convert(base, adapter=adapter, output=output)
    assert not codes_of(record)
    assert not codes_of(qconvert.verify(output, base, adapter=adapter))
    return output


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A plain adapter, and one with two added tokens, of which one ends a text, and a template that uses them."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters.save_adapter(TINY_LLAMA, folder / "plain", target_modules=["q_proj", "down_proj"])
    tokenizer = tokenizer_in(TINY_LLAMA)
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = TEMPLATE
    model = adapters.load(TINY_LLAMA)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapters.train(model, folder / "chat", target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(folder / "chat")
    return folder


@pytest.fixture
def plain(saved, tmp_path):
    return shutil.copytree(saved / "plain", tmp_path / "plain")


@pytest.fixture
def chat(saved, tmp_path):
    return shutil.copytree(saved / "chat", tmp_path / "chat")


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(TINY_LLAMA, tmp_path / "base")


def assert_chats_as_trained(output, adapter):
    found, wanted = tokenizer_in(output), tokenizer_in(adapter)
    assert found.apply_chat_template(CHAT, tokenize=False) == "<|turn|>Hello<|end|>"
    assert found.apply_chat_template(CHAT) == wanted.apply_chat_template(CHAT)
    assert found.eos_token == "<|end|>"
    assert document(output / "config.json")["vocab_size"] == len(wanted)
    assert document(output / "config.json")["eos_token_id"] == wanted.eos_token_id


def keep_template(folder, text, place):
    """Stores a chat template as transformers 5 does, in a file, or as transformers 4 did, in the tokenizer's config."""
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings.pop("chat_template", None)
        if place == "config":
            settings["chat_template"] = text
        elif place == "file":
            (folder / "chat_template.jinja").write_text(text)


@pytest.mark.parametrize("in_base", ["file", "config", None])
@pytest.mark.parametrize("in_adapter", ["file", "config"])
def test_the_adapters_tokenizer_and_template_win(base, chat, tmp_path, in_base, in_adapter):
    keep_template(base, OLD_TEMPLATE, in_base)
    keep_template(chat, TEMPLATE, in_adapter)
    assert_chats_as_trained(merge(base, chat, tmp_path / "out"), chat)


@pytest.mark.parametrize("in_base", ["file", "config"])
def test_the_bases_template_stays_if_the_adapter_has_none(base, chat, tmp_path, in_base):
    keep_template(base, OLD_TEMPLATE, in_base)
    keep_template(chat, None, None)
    assert tokenizer_in(merge(base, chat, tmp_path / "out")).apply_chat_template(CHAT, tokenize=False) == "old Hello"


def test_a_template_that_lies_alone_beside_the_adapter(base, plain, tmp_path):
    keep_template(base, OLD_TEMPLATE, "config")
    (plain / "chat_template.jinja").write_text(TEMPLATE)
    assert tokenizer_in(merge(base, plain, tmp_path / "out")).chat_template == TEMPLATE


def test_generation_stops_at_the_new_token(base, chat, tmp_path):
    (base / "generation_config.json").write_text('{"eos_token_id": [2, 7], "top_k": 9}')
    stop = tokenizer_in(chat).eos_token_id
    fitted = document(merge(base, chat, tmp_path / "fitted") / "generation_config.json")
    assert fitted == {"eos_token_id": [stop, 2, 7], "top_k": 9}
    (chat / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    assert document(merge(base, chat, tmp_path / "own") / "generation_config.json") == {"eos_token_id": stop}


def test_a_merge_with_the_bases_template_fails_verification(chat, tmp_path):
    output = merge(TINY_LLAMA, chat, tmp_path / "out")
    keep_template(output, OLD_TEMPLATE, "file")
    assert not qconvert.verify(output, TINY_LLAMA, adapter=chat)["passed"]


def test_the_trainers_length_limit_is_not_released(chat, tmp_path):
    tokenizer = tokenizer_in(chat)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer("Hello", truncation=True, padding="max_length", max_length=8)
    tokenizer.save_pretrained(chat)
    assert document(chat / "tokenizer.json")["truncation"]
    released = document(merge(TINY_LLAMA, chat, tmp_path / "out") / "tokenizer.json")
    assert released == document(chat / "tokenizer.json") | {"truncation": None, "padding": None}


def test_nothing_else_of_the_trainers_folder_is_released(chat, tmp_path):
    for name in ("hf_token.txt", "train.jsonl", "training_args.bin"):
        (chat / name).write_text("private")
    output = merge(TINY_LLAMA, chat, tmp_path / "out")
    assert not [file.name for file in output.iterdir() if b"private" in file.read_bytes() or "adapter" in file.name]
    (tmp_path / ".env").write_text("private")
    (chat / "merges.txt").symlink_to(tmp_path / ".env")
    with pytest.raises(InputError, match=r"merges\.txt.*private"):
        qconvert.convert(TINY_LLAMA, adapter=chat, output=tmp_path / "linked")


def test_both_from_the_hub(chat, tmp_path):
    (chat / "optimizer.pt").write_text("not needed")
    with serving(tmp_path / "home") as hub:
        hub.add(TINY_LLAMA, "org/base")
        hub.add(chat, "org/adapter")
        assert_chats_as_trained(merge("org/base", "org/adapter", tmp_path / "out"), chat)
    assert not list((tmp_path / "home").rglob("optimizer.pt"))


def test_added_tokens_without_their_rows_are_refused(chat, plain, tmp_path):
    tokenizer_in(chat).save_pretrained(plain)
    with pytest.raises(InputError, match=r"its tokenizer adds '<\|.*save_embedding_layers=True"):
        qconvert.convert(TINY_LLAMA, adapter=plain, output=tmp_path / "out")


def test_a_stop_token_with_no_number_is_refused(plain, tmp_path):
    (plain / "special_tokens_map.json").write_text('{"eos_token": "<|unheard of|>"}')
    with pytest.raises(InputError, match="its eos_token is"):
        qconvert.convert(TINY_LLAMA, adapter=plain, output=tmp_path / "out")


def test_a_pickled_adapter_gives_the_same_model(chat, tmp_path):
    wanted = shard_bytes(merge(TINY_LLAMA, chat, tmp_path / "one"))
    torch.save(load_file(chat / WEIGHTS), chat / "adapter_model.bin")
    (chat / WEIGHTS).unlink()
    assert shard_bytes(merge(TINY_LLAMA, chat, tmp_path / "two")) == wanted


def test_a_longer_context_comes_from_the_config_beside_the_adapter(plain, tmp_path):
    config = transformers.AutoConfig.from_pretrained(TINY_LLAMA)
    config.save_pretrained(plain)
    assert document(merge(TINY_LLAMA, plain, tmp_path / "same") / "config.json") == document(TINY_LLAMA / "config.json")
    config.rope_parameters |= {"rope_type": "linear", "factor": 4.0}
    config.max_position_embeddings *= 4
    config.save_pretrained(plain)
    merged = transformers.AutoConfig.from_pretrained(merge(TINY_LLAMA, plain, tmp_path / "longer"))
    assert merged.rope_parameters == config.rope_parameters
    assert merged.max_position_embeddings == config.max_position_embeddings


def test_a_classifier_keeps_its_labels(tmp_path):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TINY_LLAMA, id2label=labels)
    adapters.train(model, tmp_path / "adapter", target_modules=["q_proj"], task_type="SEQ_CLS")
    model.config.save_pretrained(tmp_path / "adapter")
    merged = adapters.load(merge(TINY_LLAMA, tmp_path / "adapter", tmp_path / "out"))
    assert type(merged) is transformers.LlamaForSequenceClassification
    assert merged.config.id2label == labels


def test_a_merge_is_never_merged_again(plain, tmp_path):
    merged = merge(TINY_LLAMA, plain, tmp_path / "merged")
    qconvert.quantize(merged, "fp8-token", max_shard_size="200KB", output=tmp_path / "quantized")
    qconvert.dequantize(tmp_path / "quantized", output=tmp_path / "decoded")
    qconvert.quantize(TINY_LLAMA, "int4-group64", layout="mlx", adapter=plain, output=tmp_path / "at once")
    other = adapters.save_adapter(TINY_LLAMA, tmp_path / "other", target_modules=["v_proj"])
    merge(merged, other, tmp_path / "both")
    moved = plain.rename(tmp_path / "renamed")
    for name in ("merged", "quantized", "decoded", "at once", "both"):
        with pytest.raises(InputError, match="already merged"):
            qconvert.quantize(tmp_path / name, "int8-row", adapter=moved, output=tmp_path / "twice")


@pytest.mark.parametrize("part", ["embed_tokens", "layers.2.mlp.up_proj"])
def test_an_adapter_of_another_base_of_the_same_shapes_is_refused(base, plain, tmp_path, part):
    with editing(base) as tensors:
        tensors[f"model.{part}.weight"] *= 1.05
    with pytest.raises(InputError, match=f"trained on .*tiny-llama, whose model.{part}.weight has other values"):
        qconvert.convert(base, adapter=plain, output=tmp_path / "out")
    with editing_json(plain / CONFIG) as config:
        config["base_model_name_or_path"] = None
    merge(base, plain, tmp_path / "out")


def test_an_adapter_that_was_trained_on_a_merge_needs_that_merge(plain, tmp_path):
    merged = merge(TINY_LLAMA, plain, tmp_path / "merged")
    second = adapters.save_adapter(merged, tmp_path / "second", target_modules=["v_proj"])
    with pytest.raises(InputError, match="has other values"):
        qconvert.convert(TINY_LLAMA, adapter=second, output=tmp_path / "out")
    merge(merged, second, tmp_path / "out")


def test_a_cast_of_the_base_is_the_base(plain, tmp_path):
    qconvert.convert(TINY_LLAMA, dtype="float16", output=tmp_path / "cast")
    merge(tmp_path / "cast", plain, tmp_path / "out")


def test_an_adapter_of_a_shallower_model_is_refused(plain, tmp_path):
    save_file({name: each for name, each in load(plain).items() if ".layers.2." not in name}, plain / WEIGHTS)
    with pytest.raises(InputError, match="in every layer and has 2"):
        qconvert.convert(TINY_LLAMA, adapter=plain, output=tmp_path / "out")
    with editing_json(plain / CONFIG) as config:
        config["layers_to_transform"] = [0, 1]
    merge(TINY_LLAMA, plain, tmp_path / "out")


@pytest.mark.parametrize(
    ("named", "are_others"),
    [
        ("meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Meta-Llama-3-8B-Instruct", True),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", False),
        ("models/llama", False),
        ("models/hf", False),
    ],
)
def test_which_hub_ids_show_another_base(named, are_others):
    assert are_relatives(named, "meta-llama/Llama-3.1-8B-Instruct") == are_others


def test_a_lora_bias_that_the_architecture_has_no_place_for_is_refused(tmp_path):
    base = save_tiny("mistral", tmp_path / "base")
    adapter = adapters.save_adapter(base, tmp_path / "adapter", target_modules=["v_proj"], lora_bias=True)
    with pytest.raises(InputError, match="serve it as an adapter"):
        qconvert.convert(base, adapter=adapter, output=tmp_path / "out")


def test_a_pattern_for_each_module_is_looked_up_and_not_tried(plain, monkeypatch):
    names = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(20) for expert in range(100)]
    with editing_json(plain / CONFIG) as config:
        config["rank_pattern"] = {name: rank for rank, name in enumerate(names)}
    monkeypatch.delattr(Pattern, "search")
    ranks = Setting(open_adapter(plain), "r", "rank_pattern")
    assert [ranks.of(name) for name in names] == list(range(len(names)))


def test_patterns_match_as_pefts_do(plain):

    names = [f"model.layers.{layer}.{leaf}" for layer in (1, 11) for leaf in ("mlp.up_proj", "mlp.gate_up_proj", "q")]
    patterns = [
        *("up_proj", "up.proj", "1.mlp.up_proj", r"layers\.1\.q", "^model.layers.11.q", "^layers.1.q", r".*\.q", "q$"),
        *("mlp_up_proj", "gate.up.proj", r"layers\.1+\..*", "up_proj|q", r".*\.model.layers.1.q", "model"),
    ]
    random = Random(0)
    for _ in range(100):
        ranks = {pattern: rank for rank, pattern in enumerate(random.sample(patterns, 3), 10)}
        with editing_json(plain / CONFIG) as config:
            config["rank_pattern"] = ranks
        setting = Setting(open_adapter(plain), "r", "rank_pattern")
        assert [setting.of(name) for name in names] == [ranks.get(get_pattern_key(ranks, name), 4) for name in names]
