"""Two `tokenizer.json` files with one vocabulary, held to what they make of text.

Saving a tokenizer rewrites its steps in other terms, so steps that read differently are compared by running them.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qconvert.checks.files.config_changes import shown
from qconvert.io.json_documents import Json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# What a call with a length limit leaves behind, and the values of the keys that older files omit.
_LIMITS: dict[str, Json] = {"truncation": {"direction": "Right"}, "padding": {"pad_to_multiple_of": None}}
# Settings of the model, with their defaults, that a trial may miss: one acts at random, and one only on long words.
_UNSEEN_IN_TRIALS = {"dropout": 0, "max_input_chars_per_word": 100}
_TEXTS = (
    "The Quick brown fox didn't jump; it's 1,234,567.89 km (or 42%) away! I'LL wait 20250131 s...",
    "def f(x_1): return {'a': x_1**2, \"b\": [0x1F, None]} # TODO: getHTTPResponse",
    "École naïve Straße, Привет мир, 漢字とかな, 안녕하세요, مرحبا 😀",
    "First line.\nSecond line.",
    "Cafe\u0301 \ufb01n \uff21\u2460 x\u00b2",  # Unicode's normal forms differ on these
    "\U00010300\U00010301\U00010302 unknown",  # few vocabularies have Old Italic
)
_TEXTS_WITH_RUNS_OF_SPACES = ("if x:\n    y  = 1\n\n\treturn\r\nend",)
_TEXTS_WITH_OUTER_SPACES = (" leading", "trailing ", "\nline\n")
_SAMPLED_TOKENS = 200


def other_limits(ours: Json, source: Json) -> Iterator[str]:
    """How the two differ in cutting and padding every text."""
    for key, omitted in _LIMITS.items():
        mine, other = (omitted | each[key] if isinstance(each.get(key), dict) else None for each in (ours, source))
        if mine != other:
            yield f"its {key} is {_described(mine, other)}, and in the source {_described(other, mine)}"


def _described(limit: Json | None, other: Json | None) -> str:
    if limit is None:
        return "off"
    if other is None:
        return "on, with " + shown({key: limit[key] for key in ("max_length", "strategy") if key in limit})
    return shown({key: value for key, value in limit.items() if other.get(key) != value})


def other_behaviour(ours: Json, source: Json) -> str | None:
    """A text that the two encode or decode differently, in a sentence, or None if none is found."""
    is_one_model = _is_one_model(ours["model"], source["model"])
    if is_one_model and all(ours.get(step) == source.get(step) for step in _STEPS):
        return None
    for key, default in _UNSEEN_IN_TRIALS.items():
        mine, other = (each["model"].get(key) or default for each in (ours, source))
        if mine != other:
            return f"its {key} is {shown(mine)}, and in the source {shown(other)}"
    try:
        tokenizer = _loaded(source)
        texts = _probes(tokenizer, ours, source)
        # A setting of the model, such as `ignore_merges`, may show on only a few of its own tokens.
        words = [] if is_one_model else sorted(tokenizer.get_vocab(with_added_tokens=False))
        wanted = _results(tokenizer, texts, words)
        if is_one_model:  # it takes most of the time to load
            hollow = _loaded(ours | {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []})
            for step in _STEPS:
                setattr(tokenizer, step, getattr(hollow, step))
        found = _results(tokenizer if is_one_model else _loaded(ours), texts, words)
    except Exception as error:  # the library raises nothing narrower
        return f"it is not the source's, and one of them does not load ({error})"
    for text, mine, other in zip((*texts, *words), found, wanted, strict=True):
        if mine != other:
            return f"it encodes or decodes {shown(text)} otherwise than the source's"
    return None


def values_under(key: str, document: Any) -> Iterator[Any]:
    """Every value of this key, at any depth, since steps are nested in sequences."""
    if isinstance(document, dict):
        if key in document:
            yield document[key]
        document = list(document.values())
    if isinstance(document, list):
        for member in document:
            yield from values_under(key, member)


def _is_one_model(ours: Json, source: Json) -> bool:
    """Merges have two spellings, and are compared elsewhere. Older files omit the type, and settings that are off."""
    ignored = {"merges"} if "type" in ours and "type" in source else {"merges", "type"}
    return all((ours.get(key) or None) == (source.get(key) or None) for key in (ours.keys() | source.keys()) - ignored)


def _loaded(document: Json) -> "Tokenizer":
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(document | dict.fromkeys(_LIMITS)))


def _probes(tokenizer: "Tokenizer", ours: Json, source: Json) -> list[str | tuple[str, str]]:
    """Ordinary text, a pair of texts, the vocabulary's own words, and each string that a step looks for."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    sample = tokenizer.decode(list(range(0, size, size // _SAMPLED_TOKENS + 1)))
    own_words = " ".join(word for word in sample.split() if word.isalnum())
    steps = [each.get(step) for each in (ours, source) for step in _STEPS]
    sought = [f"a{string}b" for string in values_under("String", steps) if string.strip(" ▁")]
    texts = [*_TEXTS, own_words, own_words.upper(), *sought]
    # transformers rebuilds a SentencePiece tokenizer as it loads it, and its versions treat spaces differently:
    # a Unigram model's everywhere, and a BPE model's at the edges, where `Metaspace` has replaced a normalizer.
    if not isinstance(source["model"]["vocab"], list):
        texts += _TEXTS_WITH_RUNS_OF_SPACES
        mine, other = ("Metaspace" in values_under("type", each.get("pre_tokenizer")) for each in (ours, source))
        if mine == other:
            texts += _TEXTS_WITH_OUTER_SPACES
            texts += [f"a {token['content']}b" for token in (source.get("added_tokens") or [])[:4]]
    return [*texts, ("A question?", "Its answer.")]


def _results(tokenizer: "Tokenizer", texts: list[str | tuple[str, str]], words: list[str]) -> list[object]:
    """One for each text, and then one for each word, which goes through the model alone."""
    results: list[object] = []
    for text in texts:
        encoding = tokenizer.encode(*text) if isinstance(text, tuple) else tokenizer.encode(text)
        results.append((encoding.ids, encoding.type_ids, tokenizer.decode(encoding.ids).strip()))
    model = tokenizer.model
    return results + [[token.id for token in model.tokenize(word)] for word in words]
