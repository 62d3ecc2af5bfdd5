"""Tokenizers against their source's. The `tokenizers` and `transformers` libraries say which changes matter."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import qconvert
from tests.checkpoints import TINY_LLAMA, codes_of, editing_json

CORPUS = ["The quick brown fox jumps over the lazy dog, and the other fox was late.", "if x:\n    return 1234"] * 4
TEXTS = [
    *CORPUS[:2],
    "THE Fox",
    " the fox ",
    "a <tool> b",
    "the<tool>fox",
    "<s>the",
    "Cafe\u0301 \ufb01n 漢字",
    "the" * 20,
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
FAST = "tokenizer.json"
CONFIG = "tokenizer_config.json"


def byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", "<unk>"])
    return tokenizer, trainer, "PreTrainedTokenizerFast"


def llama_2():
    """As its makers saved it, with a normalizer where transformers now puts `Metaspace`."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)])
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=["<s>", "</s>", "<unk>", *BYTES])
    return tokenizer, trainer, "LlamaTokenizer"


def bert():
    tokenizer = transformers.BertTokenizer().backend_tokenizer
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<unk>"]
    return tokenizer, trainers.WordPieceTrainer(vocab_size=90, special_tokens=special), "BertTokenizer"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A model for each kind of tokenizer, with the files that transformers 4 wrote."""
    parent = tmp_path_factory.mktemp("tokenizers")
    for make in byte_level, llama_2, bert:
        folder = shutil.copytree(TINY_LLAMA, parent / make.__name__)
        tokenizer, trainer, class_name = make()
        tokenizer.train_from_iterator(CORPUS, trainer)
        tokenizer.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
        tokenizer.save(str(folder / FAST))
        with editing_json(folder / FAST) as fast:  # the trainer can put them in the vocabulary only as added tokens
            fast["added_tokens"] = [token for token in fast["added_tokens"] if token["content"] not in BYTES]
        added = {str(token.pop("id")): token for token in fast["added_tokens"]}
        config = {"tokenizer_class": class_name, "bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added}
        if make is llama_2:
            config |= {"add_bos_token": True, "add_eos_token": False, "legacy": False}
        (folder / CONFIG).write_text(json.dumps(config))
    return parent


def loaded(folder):
    class_name = json.loads((folder / CONFIG).read_text())["tokenizer_class"]
    return getattr(transformers, class_name).from_pretrained(folder)


def behaviour(folder):
    """All that the two libraries make of the texts."""
    plain = tokenizers.Tokenizer.from_file(str(folder / FAST))
    encodings = [*map(plain.encode, TEXTS), plain.encode(*CORPUS[:2])]
    wrapped = loaded(folder)
    wrapped.pad_token = "</s>"
    batch = wrapped(TEXTS, padding=True, truncation=True)["input_ids"]
    cut = wrapped(TEXTS, truncation=True, max_length=6)["input_ids"]
    return [(each.ids, each.type_ids, plain.decode(each.ids)) for each in encodings], batch, cut


def problems(release, source):
    return [(finding["subject"], finding["problem"]) for finding in qconvert.verify(release, source)["findings"]]


@pytest.mark.parametrize("kind", ["byte_level", "llama_2", "bert"])
def test_a_tokenizer_that_was_used_and_saved_again_passes(sources, tmp_path, kind):
    release = shutil.copytree(sources / kind, tmp_path / "release")
    tokenizer = loaded(release)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # as calibration scripts do
    tokenizer(TEXTS)
    tokenizer.save_pretrained(release)
    assert (release / CONFIG).read_text() != (sources / kind / CONFIG).read_text()
    assert problems(release, sources / kind) == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"truncation": True, "max_length": 512}, 'truncation is on, with {"max_length": 512'),
        ({"padding": "max_length", "max_length": 64}, 'padding is on, with {"strategy": {"Fixed": 64}}'),
    ],
)
def test_a_limit_that_a_call_left_behind_fails(sources, tmp_path, call, words):
    release = shutil.copytree(sources / "bert", tmp_path / "release")
    tokenizer = loaded(release)
    tokenizer("the fox", **call)
    tokenizer.save_pretrained(release)
    ((file, problem),) = problems(release, sources / "bert")
    assert file == FAST and words in problem
    assert codes_of(qconvert.verify(sources / "bert", release)) == {"side-file-differs"}
    assert qconvert.verify(release, release)["passed"]


def last_token(**flags):
    return lambda fast: fast["added_tokens"][-1].update(flags)


def step(name, **settings):
    return lambda fast: fast.update({name: settings})


CHANGES = {
    "a token eats the space before it": ("byte_level", FAST, last_token(lstrip=True)),
    "a token eats the space after it": ("byte_level", FAST, last_token(rstrip=True)),
    "a token matches only as a word": ("byte_level", FAST, last_token(single_word=True)),
    "a token is dropped in decoding": ("byte_level", FAST, last_token(special=True)),
    "a token is normalized": ("llama_2", FAST, last_token(normalized=True)),
    "a special token is split": ("byte_level", FAST, lambda fast: fast["added_tokens"].pop(0)),
    "dropout": ("byte_level", FAST, lambda fast: fast["model"].update(dropout=0.5)),
    "no bytes for rare characters": ("llama_2", FAST, lambda fast: fast["model"].update(byte_fallback=False)),
    "long words are unknown": ("bert", FAST, lambda fast: fast["model"].update(max_input_chars_per_word=50)),
    "composed characters": ("byte_level", FAST, step("normalizer", type="NFC")),
    "outer spaces": ("byte_level", FAST, step("normalizer", type="Strip", strip_left=False, strip_right=True)),
    "indentation": ("byte_level", FAST, step("normalizer", type="Replace", pattern={"Regex": " +"}, content=" ")),
    "one word": ("byte_level", FAST, step("normalizer", type="Replace", pattern={"String": "lazy dog"}, content="")),
    "a pair's segments": ("bert", FAST, lambda fast: fast["post_processor"]["pair"][3]["Sequence"].update(type_id=0)),
    "a length limit": ("byte_level", CONFIG, lambda config: config.update(model_max_length=8)),
    "the padded side": ("byte_level", CONFIG, lambda config: config.update(padding_side="left")),
    "the cut side": ("byte_level", CONFIG, lambda config: config.update(truncation_side="left")),
    "special tokens are split": ("byte_level", CONFIG, lambda config: config.update(split_special_tokens=True)),
    "no first space": ("llama_2", CONFIG, lambda config: config.update(add_prefix_space=False)),
    "another class": ("byte_level", CONFIG, lambda config: config.update(tokenizer_class="LlamaTokenizer")),
    "accents stay": ("bert", CONFIG, lambda config: config.update(strip_accents=False)),
    "ideographs stay together": ("bert", CONFIG, lambda config: config.update(tokenize_chinese_chars=False)),
    "one more special token": ("byte_level", CONFIG, lambda config: config.update(extra_special_tokens=["zy do"])),
    "a listed token eats a space": (
        "byte_level",
        CONFIG,
        lambda config: [*config["added_tokens_decoder"].values()][-1].update(lstrip=True),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_setting_that_changes_what_text_encodes_to_fails(sources, tmp_path, name):
    kind, file, change = CHANGES[name]
    release = shutil.copytree(sources / kind, tmp_path / "release")
    with editing_json(release / file) as document:
        change(document)
    assert behaviour(release) != behaviour(sources / kind)
    assert {subject for subject, _ in problems(release, sources / kind)} == {file}
    if file == CONFIG and name != "another class":  # saving may replace a class by the generic one
        assert codes_of(qconvert.verify(sources / kind, release)) == {"side-file-differs"}


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("byte_level", {"padding_side": "right", "split_special_tokens": False, "model_max_length": 1e30}),
        ("byte_level", {"add_prefix_space": False, "add_bos_token": False, "clean_up_tokenization_spaces": False}),
        ("llama_2", {"padding_side": "left", "add_prefix_space": True}),
        ("bert", {"strip_accents": True, "do_lower_case": True, "extra_special_tokens": ["<unk>"]}),
    ],
)
def test_a_default_that_is_spelled_out_passes(sources, tmp_path, kind, setting):
    release = shutil.copytree(sources / kind, tmp_path / "release")
    with editing_json(release / CONFIG) as config:
        config |= setting
    assert behaviour(release) == behaviour(sources / kind)
    assert problems(release, sources / kind) == problems(sources / kind, release) == []
