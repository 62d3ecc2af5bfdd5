"""What transformers sets up around a vocabulary: its added tokens, its class and the settings of its config."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.config_changes import shown
from qconvert.checks.files.config_defaults import defaults_of
from qconvert.checks.files.tokenizer_steps import values_under
from qconvert.io.json_documents import Json

FAST = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# Settings that say where or how it was saved, or that are compared in another way.
_NOT_SETTINGS = {"name_or_path", "is_local", "local_files_only", "backend", "chat_template", "auto_map", "from_slow"}
_NOT_SETTINGS |= {"added_tokens_decoder", *_TOKEN_LISTS}
_NO_LIMIT = 10**20  # transformers takes any model_max_length from here up for none
_COMMON_DEFAULTS = {
    "model_max_length": _NO_LIMIT,
    "padding_side": "right",
    "truncation_side": "right",
    "split_special_tokens": False,
    "fix_mistral_regex": False,
    "sanitize_control_tokens": False,
}
# Saving a tokenizer adds and drops settings. These count even then, if they depart from what goes without saying.
_DECISIVE = {*_COMMON_DEFAULTS, "do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"}
_DECISIVE_IF_ADDED = {"add_bos_token", "add_eos_token", "bos_token", "eos_token", "unk_token", "legacy"}
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these run `tokenizer.json` as it is written
_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")


class TokenizerSetup:
    """One folder's tokenizer, as transformers puts it together from several files."""

    def __init__(self, side: SideDocuments, folder: str, usual_class: str) -> None:
        """`usual_class` stands in if its config names none, where loaders go by the model's type."""
        self.side = side
        self.folder = folder
        self.config = side.settings(folder + CONFIG)
        self.fast = side.settings(folder + FAST)
        self.class_name = str(self.config.get("tokenizer_class") or usual_class).removesuffix("Fast")

    @cached_property
    def _joined(self) -> Json:
        special = self.side.settings(self.folder + SPECIAL_TOKENS)
        return special | self.config if "added_tokens_decoder" in self.config else self.config | special

    @cached_property
    def settings(self) -> Json:
        """Those that its files state."""
        settings = {
            key: _text_of(value)
            for key, value in self._joined.items()
            if value is not None and key not in _NOT_SETTINGS and not key.endswith(("_file", "_class", "_path"))
        }
        length = settings.get("model_max_length", settings.pop("max_len", None))
        if isinstance(length, int | float):
            settings["model_max_length"] = min(length, _NO_LIMIT)
        return settings

    @cached_property
    def defaults(self) -> Json:
        """What each setting is where no file states it. Some follow from the steps in `tokenizer.json`."""
        defaults = _COMMON_DEFAULTS | defaults_of(self.class_name).values
        for key, step in (("padding_side", "padding"), ("truncation_side", "truncation")):
            for direction in values_under("direction", self.fast.get(step)):
                defaults[key] = str(direction).lower()
        if "tokenize_chinese_chars" in defaults:  # BERT's, which strips accents whenever it lowers the case
            defaults["strip_accents"] = self.settings.get("do_lower_case", defaults.get("do_lower_case"))
        splitter = self.fast.get("pre_tokenizer")
        for has_prefix in values_under("add_prefix_space", splitter):
            defaults.setdefault("add_prefix_space", has_prefix)
        for scheme in values_under("prepend_scheme", splitter):
            defaults.setdefault("add_prefix_space", scheme != "never")
            defaults["legacy"] = scheme == "always"
        if "Prepend" in values_under("type", self.fast.get("normalizer")):
            defaults |= {"add_prefix_space": True, "legacy": None}
        if self.fast:
            template = next(values_under("single", self.fast.get("post_processor")), None)
            inserted = list(values_under("id", template)) or [None]
            for end, token in (("bos", inserted[0]), ("eos", inserted[-1])):
                named = self.settings.get(f"{end}_token", defaults.get(f"{end}_token"))
                defaults[f"add_{end}_token"] = token is not None and token == named
        return defaults

    @cached_property
    def added_in_fast_file(self) -> dict[str, Json]:
        """The added tokens of `tokenizer.json`, by their text. Loaders other than transformers see only these."""
        return _by_text(self.fast.get("added_tokens"))

    @cached_property
    def added(self) -> dict[str, Json]:
        """Each added token's number and flags, by its text. The config's entries outrank those of other files."""
        listed = self.config.get("added_tokens_decoder")
        if isinstance(listed, dict):
            entries = [each | {"id": _number(key)} for key, each in listed.items() if isinstance(each, dict)]
            return self.added_in_fast_file | _by_text(entries)
        numbers = self.side.settings(self.folder + ADDED_TOKENS)
        return {text: {"id": number} for text, number in numbers.items()} | self.added_in_fast_file

    @cached_property
    def named(self) -> set[str]:
        """The tokens that its settings call special, which transformers adds if they are not added yet."""
        tokens = [value for key, value in self.settings.items() if key.endswith("_token")]
        for key in _TOKEN_LISTS:
            listed = self._joined.get(key)
            if isinstance(listed, dict | list):
                tokens += map(_text_of, listed.values() if isinstance(listed, dict) else listed)
        return {token for token in tokens if isinstance(token, str)}

    @cached_property
    def implied(self) -> set[str]:
        """The special tokens that it has without listing them as added: those it names, and its class's own."""
        defaults = defaults_of(self.class_name).values
        return self.named | {str(value) for key, value in defaults.items() if key.endswith("_token")}


def _text_of(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _number(key: str) -> int | str:
    return int(key) if key.isdecimal() and len(key) < 20 else key


def _by_text(entries: Any) -> dict[str, Json]:
    if not isinstance(entries, list):
        return {}
    return {str(entry.get("content")): entry for entry in entries if isinstance(entry, dict)}


def other_settings(ours: TokenizerSetup, source: TokenizerSetup) -> Iterator[str]:
    """Each difference in the class or the settings, in a sentence."""
    if _is_another_class(ours.class_name, source.class_name):
        yield f"tokenizer_class is {shown(ours.class_name)}, and in the source {shown(source.class_name)}"
    if ours.settings == source.settings:
        return
    for key in source.settings | ours.settings:
        mine = ours.settings.get(key, ours.defaults.get(key))
        other = source.settings.get(key, source.defaults.get(key))
        if key not in ours.settings:
            is_token = key.endswith("_token") and isinstance(other, str)
            counts = is_token or (key in _DECISIVE and mine is not None)
        elif key not in source.settings:
            counts = key in _DECISIVE | _DECISIVE_IF_ADDED and other is not None
        else:
            counts = True
        if counts and mine != other:
            yield f"{key} is {_shown_setting(mine)}, and in the source {_shown_setting(other)}"


def _shown_setting(value: Any) -> str:
    if value is None:
        return "absent"
    return "unlimited" if value == _NO_LIMIT else shown(value)


def _is_another_class(ours: str, source: str) -> bool:
    """A class builds its own steps. A name that is not in the table may be an alias, which saving replaces."""
    if ours == source or not defaults_of(ours).values:
        return False
    return source in _GENERIC_CLASSES or bool(defaults_of(source).values)


def other_added_token(ours: TokenizerSetup, source: TokenizerSetup) -> str | None:
    """The first difference in the tokens that are matched whole, before the text is split, in a sentence."""
    lost: set[str] = set()
    gained: set[str] = set()
    # A SentencePiece model holds some such tokens itself, so a side with no tokenizer.json may list fewer.
    if ours.fast or not source.fast:
        lost = (source.added.keys() | source.named) - ours.added.keys() - ours.implied
    if source.fast or not ours.fast:
        gained = (ours.added.keys() | ours.named) - source.added.keys() - source.implied
    if ours.fast:
        lost |= source.added_in_fast_file.keys() - ours.added_in_fast_file.keys()
    if lost:
        return f"{shown(min(lost))} is an added token only in the source"
    if gained:
        return f"{shown(min(gained))} is an added token, and in the source it is not"
    for text, wanted in source.added.items():
        entries = [ours.added.get(text, {})]
        if ours.added_in_fast_file.get(text) != source.added_in_fast_file.get(text):
            entries.append(ours.added_in_fast_file.get(text, {}))
        for entry in entries:
            if problem := _other_flag(text, entry, wanted, source):
                return problem
    return None


def _other_flag(text: str, mine: Json, other: Json, source: TokenizerSetup) -> str | None:
    keys = ["id", *_MATCHING_FLAGS]
    if source.fast.get("normalizer"):
        keys.append("normalized")
    if other.get("special") or text not in source.implied:  # loading makes a named token special
        keys.append("special")
    for key in keys:
        if key in mine and key in other and mine[key] != other[key]:
            return f"the added token {shown(text)} has {key} {shown(mine[key])}, and in the source {shown(other[key])}"
    return None
