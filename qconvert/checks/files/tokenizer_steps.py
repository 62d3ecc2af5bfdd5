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
_PROBED_ADDED_TOKENS = 4
_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
Probe = str | tuple[str, str]  # a text, or a pair of texts


def limit_differences(document: Json, source: Json) -> Iterator[str]:
    """Yields a sentence if two `tokenizer.json` files truncate text differently, and one if they pad it differently."""
    for key in _LIMITS:
        limit = _limit_in(document, key)
        source_limit = _limit_in(source, key)
        if limit != source_limit:
            yield f"its {key} is {_described(limit, source_limit)}, and in the source {_described(source_limit, limit)}"


def _limit_in(document: Json, key: str) -> Json | None:
    """Returns the settings of truncation or of padding, with those that older files omit, or None if it is off."""
    stated = document.get(key)
    return _LIMITS[key] | stated if isinstance(stated, dict) else None


def _described(limit: Json | None, other: Json | None) -> str:
    """Describes one side's truncation or padding by what sets it apart from the other side's."""
    if limit is None:
        return "off"
    if other is None:
        return "on, with " + shown({key: limit[key] for key in ("max_length", "strategy") if key in limit})
    return shown({key: value for key, value in limit.items() if other.get(key) != value})


def behaviour_difference(document: Json, source: Json) -> str | None:
    """Returns a sentence on a text that the two encode or decode differently, or None if none is found."""
    is_same_model = _is_same_model(document["model"], source["model"])
    if is_same_model and all(document.get(step) == source.get(step) for step in _STEPS):
        return None
    for key, default in _UNSEEN_IN_TRIALS.items():
        value = document["model"].get(key) or default
        source_value = source["model"].get(key) or default
        if value != source_value:
            return f"its {key} is {shown(value)}, and in the source {shown(source_value)}"
    try:
        probe = _first_differing_probe(document, source, is_same_model)
    except Exception as error:  # the library raises nothing narrower
        return f"it is not the source's, and one of them does not load ({error})"
    if probe is None:
        return None
    return f"it encodes or decodes {shown(probe)} otherwise than the source's"


def values_under(key: str, document: Any) -> Iterator[Any]:
    """Yields every value of this key, at any depth, since steps are nested in sequences."""
    if isinstance(document, dict):
        if key in document:
            yield document[key]
        document = list(document.values())
    if isinstance(document, list):
        for member in document:
            yield from values_under(key, member)


def _is_same_model(model: Json, source_model: Json) -> bool:
    """Whether two `model` sections agree, but for their merges, which have two spellings and are compared elsewhere.

    Older files omit the type, and the settings that are off.
    """
    keys = (model.keys() | source_model.keys()) - {"merges"}
    if "type" not in model or "type" not in source_model:
        keys.discard("type")
    return all((model.get(key) or None) == (source_model.get(key) or None) for key in keys)


def _first_differing_probe(document: Json, source: Json, is_same_model: bool) -> Probe | None:
    """Runs both tokenizers on sample texts, and returns the first on which they differ."""
    tokenizer = _loaded(source)
    texts = _probes(tokenizer, document, source)
    # A setting of the model, such as `ignore_merges`, may show on only a few of its own tokens.
    words = [] if is_same_model else sorted(tokenizer.get_vocab(with_added_tokens=False))
    source_results = _results(tokenizer, texts, words)
    if is_same_model:  # the model takes most of the time to load, so only the steps around it are exchanged
        steps_alone = _loaded(document | {"model": _EMPTY_MODEL, "added_tokens": []})
        for step in _STEPS:
            setattr(tokenizer, step, getattr(steps_alone, step))
    else:
        tokenizer = _loaded(document)
    results = _results(tokenizer, texts, words)
    for probe, result, source_result in zip([*texts, *words], results, source_results, strict=True):
        if result != source_result:
            return probe
    return None


def _loaded(document: Json) -> "Tokenizer":
    """Returns the tokenizer of a `tokenizer.json`, with truncation and padding off."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(document | dict.fromkeys(_LIMITS)))


def _probes(tokenizer: "Tokenizer", document: Json, source: Json) -> list[Probe]:
    """Returns ordinary text, the vocabulary's own words, each string that a step looks for, and a pair of texts."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    sample = tokenizer.decode(list(range(0, size, size // _SAMPLED_TOKENS + 1)))
    vocabulary_words = " ".join(word for word in sample.split() if word.isalnum())
    steps = [document.get(step) for step in _STEPS] + [source.get(step) for step in _STEPS]
    sought = [f"a{string}b" for string in values_under("String", steps) if string.strip(" ▁")]
    texts = [*_TEXTS, vocabulary_words, vocabulary_words.upper(), *sought, *_probes_of_spaces(document, source)]
    return [*texts, ("A question?", "Its answer.")]


def _probes_of_spaces(document: Json, source: Json) -> list[str]:
    """Returns the texts with unusual spaces on which the two must agree.

    transformers rebuilds a SentencePiece tokenizer as it loads it, and its versions treat spaces differently:
    a Unigram model's everywhere, and a BPE model's at the edges, where `Metaspace` has replaced a normalizer.
    """
    is_unigram = isinstance(source["model"]["vocab"], list)
    if is_unigram:
        return []
    texts = list(_TEXTS_WITH_RUNS_OF_SPACES)
    if _has_metaspace(document) == _has_metaspace(source):
        added_tokens = source.get("added_tokens") or []
        texts += _TEXTS_WITH_OUTER_SPACES
        texts += [f"a {token['content']}b" for token in added_tokens[:_PROBED_ADDED_TOKENS]]
    return texts


def _has_metaspace(document: Json) -> bool:
    return "Metaspace" in values_under("type", document.get("pre_tokenizer"))


def _results(tokenizer: "Tokenizer", texts: list[Probe], words: list[str]) -> list[object]:
    """Returns what a tokenizer makes of each text, and then of each word, which goes through its model alone."""
    results: list[object] = []
    for text in texts:
        encoding = tokenizer.encode(*text) if isinstance(text, tuple) else tokenizer.encode(text)
        results.append((encoding.ids, encoding.type_ids, tokenizer.decode(encoding.ids).strip()))
    model = tokenizer.model
    for word in words:
        results.append([token.id for token in model.tokenize(word)])
    return results
