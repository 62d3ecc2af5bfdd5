"""What transformers sets up around a vocabulary: its added tokens, its class and the settings of its config."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.config_changes import shown
from qconvert.checks.files.config_defaults import defaults_of
from qconvert.checks.files.tokenizer_steps import values_under
from qconvert.io.json_documents import Json

FAST_TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# Keys that say where or how a tokenizer was saved, or that are compared in another way.
_NOT_SETTINGS = {
    "name_or_path",
    "is_local",
    "local_files_only",
    "backend",
    "chat_template",
    "auto_map",
    "from_slow",
    "added_tokens_decoder",
    *_TOKEN_LISTS,
}
_NOT_SETTING_SUFFIXES = ("_file", "_class", "_path")
_NO_LIMIT = 10**20  # transformers takes any model_max_length from here up for none
_MOST_ID_DIGITS = 19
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
_DECISIVE_IF_ADDED = {*_DECISIVE, "add_bos_token", "add_eos_token", "bos_token", "eos_token", "unk_token", "legacy"}
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these run `tokenizer.json` as it is written
_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")


@dataclass
class TokenizerSetup:
    """One folder's tokenizer, as transformers puts it together from several files."""

    documents: SideDocuments
    folder: str
    fallback_class: str  # stands in if its config names none, where loaders go by the model's type

    @cached_property
    def config(self) -> Json:
        return self.documents.settings(self.folder + TOKENIZER_CONFIG)

    @cached_property
    def fast(self) -> Json:
        """The contents of `tokenizer.json`, which are empty if there is none."""
        return self.documents.settings(self.folder + FAST_TOKENIZER)

    @cached_property
    def class_name(self) -> str:
        return str(self.config.get("tokenizer_class") or self.fallback_class).removesuffix("Fast")

    @cached_property
    def _config_with_special_tokens(self) -> Json:
        """The config and the map of special tokens in one. The config outranks the map only in its newer form."""
        special_tokens = self.documents.settings(self.folder + SPECIAL_TOKENS)
        if "added_tokens_decoder" in self.config:
            return special_tokens | self.config
        return self.config | special_tokens

    @cached_property
    def settings(self) -> Json:
        """The settings that the tokenizer's files state."""
        settings = {}
        for key, value in self._config_with_special_tokens.items():
            if value is not None and key not in _NOT_SETTINGS and not key.endswith(_NOT_SETTING_SUFFIXES):
                settings[key] = _text_of(value)
        older_length = settings.pop("max_len", None)
        length = settings.get("model_max_length", older_length)
        if isinstance(length, int | float):
            settings["model_max_length"] = min(length, _NO_LIMIT)
        return settings

    @cached_property
    def defaults(self) -> Json:
        """What each setting is where no file states it. Some follow from the steps in `tokenizer.json`."""
        defaults = _COMMON_DEFAULTS | defaults_of(self.class_name).values
        for step in ("padding", "truncation"):
            for direction in values_under("direction", self.fast.get(step)):
                defaults[f"{step}_side"] = str(direction).lower()
        if "tokenize_chinese_chars" in defaults:  # BERT's, which strips accents whenever it lowers the case
            defaults["strip_accents"] = self.settings.get("do_lower_case", defaults.get("do_lower_case"))
        self._add_prefix_space_defaults(defaults)
        if self.fast:
            self._add_outer_token_defaults(defaults)
        return defaults

    def _add_prefix_space_defaults(self, defaults: Json) -> None:
        """Says, from the pre-tokenizer and the normalizer, whether a space is put before a text."""
        pre_tokenizer = self.fast.get("pre_tokenizer")
        for has_prefix in values_under("add_prefix_space", pre_tokenizer):
            defaults.setdefault("add_prefix_space", has_prefix)
        for prepend_scheme in values_under("prepend_scheme", pre_tokenizer):
            defaults.setdefault("add_prefix_space", prepend_scheme != "never")
            defaults["legacy"] = prepend_scheme == "always"
        if "Prepend" in values_under("type", self.fast.get("normalizer")):
            defaults["add_prefix_space"] = True
            defaults["legacy"] = None

    def _add_outer_token_defaults(self, defaults: Json) -> None:
        """Says, from the post-processor's template, whether a text gets a BOS token and an EOS token."""
        template = next(values_under("single", self.fast.get("post_processor")), None)
        template_ids = list(values_under("id", template)) or [None]
        for end, inserted in (("bos", template_ids[0]), ("eos", template_ids[-1])):
            named = self.settings.get(f"{end}_token", defaults.get(f"{end}_token"))
            defaults[f"add_{end}_token"] = inserted is not None and inserted == named

    @cached_property
    def added_in_fast_file(self) -> dict[str, Json]:
        """The added tokens of `tokenizer.json`, by their text. Loaders other than transformers see only these."""
        return _by_text(self.fast.get("added_tokens"))

    @cached_property
    def added_tokens(self) -> dict[str, Json]:
        """Each added token's id and flags, by its text. The config's entries outrank those of other files."""
        listed = self.config.get("added_tokens_decoder")
        if isinstance(listed, dict):
            entries = [entry | {"id": _token_id(key)} for key, entry in listed.items() if isinstance(entry, dict)]
            return self.added_in_fast_file | _by_text(entries)
        token_ids = self.documents.settings(self.folder + ADDED_TOKENS)
        return {text: {"id": token_id} for text, token_id in token_ids.items()} | self.added_in_fast_file

    @cached_property
    def named_tokens(self) -> set[str]:
        """The tokens that the settings call special, which transformers adds if they are not added yet."""
        tokens = [value for key, value in self.settings.items() if key.endswith("_token")]
        for key in _TOKEN_LISTS:
            listed = self._config_with_special_tokens.get(key)
            if isinstance(listed, dict):
                listed = list(listed.values())
            if isinstance(listed, list):
                tokens += map(_text_of, listed)
        return {token for token in tokens if isinstance(token, str)}

    @cached_property
    def implied_tokens(self) -> set[str]:
        """The special tokens that need no listing as added: those that the settings name, and the class's own."""
        class_defaults = defaults_of(self.class_name).values
        return self.named_tokens | {str(value) for key, value in class_defaults.items() if key.endswith("_token")}


def _text_of(token: Any) -> Any:
    """Returns the text of a token that is written as an object with flags, and any other value as it is."""
    return token.get("content", token) if isinstance(token, dict) else token


def _token_id(key: str) -> int | str:
    """Returns a key of `added_tokens_decoder` as a number, or as it is if it is no id."""
    return int(key) if key.isdecimal() and len(key) <= _MOST_ID_DIGITS else key


def _by_text(entries: Any) -> dict[str, Json]:
    if not isinstance(entries, list):
        return {}
    return {str(entry.get("content")): entry for entry in entries if isinstance(entry, dict)}


def setting_differences(setup: TokenizerSetup, source: TokenizerSetup) -> Iterator[str]:
    """Yields a sentence for each difference in the class or the settings."""
    if _is_another_class(setup.class_name, source.class_name):
        yield f"tokenizer_class is {shown(setup.class_name)}, and in the source {shown(source.class_name)}"
    if setup.settings == source.settings:
        return
    for key in source.settings | setup.settings:
        value = setup.settings.get(key, setup.defaults.get(key))
        source_value = source.settings.get(key, source.defaults.get(key))
        if key not in setup.settings:
            is_token = key.endswith("_token") and isinstance(source_value, str)
            matters = is_token or (key in _DECISIVE and value is not None)
        elif key not in source.settings:
            matters = key in _DECISIVE_IF_ADDED and source_value is not None
        else:
            matters = True
        if matters and value != source_value:
            yield f"{key} is {_shown_setting(value)}, and in the source {_shown_setting(source_value)}"


def _shown_setting(value: Any) -> str:
    if value is None:
        return "absent"
    return "unlimited" if value == _NO_LIMIT else shown(value)


def _is_another_class(class_name: str, source_class_name: str) -> bool:
    """Whether the class would build other steps. A name that the table lacks may be an alias, which saving replaces."""
    if class_name == source_class_name or not defaults_of(class_name).values:
        return False
    return source_class_name in _GENERIC_CLASSES or bool(defaults_of(source_class_name).values)


def added_token_difference(setup: TokenizerSetup, source: TokenizerSetup) -> str | None:
    """Returns a sentence on the first difference in the tokens that are matched whole, before the text is split."""
    lost = _tokens_only_in(source, setup)
    if setup.fast:
        lost |= source.added_in_fast_file.keys() - setup.added_in_fast_file.keys()
    if lost:
        return f"{shown(min(lost))} is an added token only in the source"
    if gained := _tokens_only_in(setup, source):
        return f"{shown(min(gained))} is an added token, and in the source it is not"
    for text, source_entry in source.added_tokens.items():
        entries = [setup.added_tokens.get(text, {})]
        if setup.added_in_fast_file.get(text) != source.added_in_fast_file.get(text):
            entries.append(setup.added_in_fast_file.get(text, {}))
        for entry in entries:
            if problem := _flag_difference(text, entry, source_entry, source):
                return problem
    return None


def _tokens_only_in(setup: TokenizerSetup, other: TokenizerSetup) -> set[str]:
    """Returns the added and special tokens of one tokenizer that the other surely lacks."""
    if setup.fast and not other.fast:
        return set()  # a SentencePiece model holds some such tokens itself, so the other may list fewer
    return (setup.added_tokens.keys() | setup.named_tokens) - other.added_tokens.keys() - other.implied_tokens


def _flag_difference(text: str, entry: Json, source_entry: Json, source: TokenizerSetup) -> str | None:
    """Returns a sentence on the first id or flag of an added token that both sides state, and that differs."""
    keys = ["id", *_MATCHING_FLAGS]
    if source.fast.get("normalizer"):
        keys.append("normalized")
    if source_entry.get("special") or text not in source.implied_tokens:  # loading makes a named token special
        keys.append("special")
    for key in keys:
        if key in entry and key in source_entry and entry[key] != source_entry[key]:
            values = f"{shown(entry[key])}, and in the source {shown(source_entry[key])}"
            return f"the added token {shown(text)} has {key} {values}"
    return None
