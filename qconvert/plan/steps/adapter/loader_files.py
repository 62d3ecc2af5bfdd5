"""The merged model's tokenizer, chat templates, processor and generation config: the adapter's, where it has them."""

from functools import cached_property
from typing import Any

from qconvert.checkpoint.allow_list import links_to_private_file
from qconvert.checkpoint.contents import read_document
from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import CONFIG, PICKLE, WEIGHTS, is_vocabulary
from qconvert.inputs.overlay import FileChanges
from qconvert.io import limits
from qconvert.io.json_documents import Json, broken_file, dump_json, parse_json
from qconvert.io.origin import Folder, Origin
from qconvert.plan.steps.adapter.draft import SAVE_EMBEDDINGS, Draft

FAST = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
MORE_TEMPLATES = "additional_chat_templates/"
GENERATION = "generation_config.json"
PROCESSOR = "processor_config.json"
# transformers 5 keeps each of these inside the processor's config, under one of the names given.
PREPROCESSORS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}


class _Side:
    """Some files of the base or of the adapter."""

    def __init__(self, origin: Origin, files: list[str]) -> None:
        self.origin = origin
        self.files = set(files)
        self._parsed = dict[str, Json]()

    def document(self, file: str) -> Json:
        return (read_document(self.origin, file) or {}) if file in self.files else {}

    def parsed(self, file: str) -> Json:
        """A JSON file that may hold a whole vocabulary."""
        if file not in self._parsed:
            label = self.origin.label(file)
            size = self.origin.size(file) or 0
            if size > limits.SIDE_FILE_BYTES:
                raise InputError(f"{label} has {size:,} bytes, past the limit of {limits.SIDE_FILE_BYTES:,}.")
            document = parse_json(self.origin.read(file, 0, size), label, None)
            if not isinstance(document, dict):
                raise broken_file(label, "it must hold a JSON object")
            self._parsed[file] = document
        return self._parsed[file]

    @cached_property
    def vocabularies(self) -> set[str]:
        return {file for file in self.files if is_vocabulary(file) or file == "merges.txt"}

    @cached_property
    def template_files(self) -> set[str]:
        return {
            file for file in self.files if file in (TEMPLATE, PROCESSOR_TEMPLATE) or file.startswith(MORE_TEMPLATES)
        }

    @cached_property
    def inline_templates(self) -> dict[str, bytes]:
        """Those in the tokenizer's config, by the file that each would have."""
        held = self.document(SETTINGS).get("chat_template")
        if isinstance(held, list):
            held = {str(each.get("name")): each.get("template") for each in held if isinstance(each, dict)}
        named = held if isinstance(held, dict) else {"default": held}
        templates = {}
        for name, text in named.items():
            if isinstance(text, str) and text and name.replace("-", "_").isidentifier():
                templates[TEMPLATE if name == "default" else f"{MORE_TEMPLATES}{name}.jinja"] = text.encode()
        return templates

    @cached_property
    def token_ids(self) -> dict[str, int]:
        """The number of each token, as far as files in JSON give them."""
        ids = dict[str, int]()
        for file in (file for file in ("vocab.json", ADDED_TOKENS, SETTINGS, FAST) if file in self.files):
            document = self.parsed(file)
            try:
                ids |= {token: number for token, number in _numbered(file, document).items() if type(number) is int}
            except (LookupError, TypeError, ValueError, AttributeError):
                raise broken_file(self.origin.label(file), "its tokens cannot be read") from None
        return ids

    def special_token(self, kind: str) -> object:
        """Returns the text of a special token such as `eos`, from whichever file transformers takes it."""
        settings = self.document(SETTINGS)
        special = self.document(SPECIAL_TOKENS)
        settings_win = "added_tokens_decoder" in settings
        merged = special | settings if settings_win else settings | special
        token = merged.get(f"{kind}_token")
        return token.get("content") if isinstance(token, dict) else token


def _numbered(file: str, document: Any) -> Any:
    if file == SETTINGS:
        return {each["content"]: int(number) for number, each in (document.get("added_tokens_decoder") or {}).items()}
    if file != FAST:
        return document
    vocabulary = document["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece[0]: number for number, piece in enumerate(vocabulary)}
    return vocabulary | {each["content"]: each["id"] for each in document.get("added_tokens") or ()}


def fit_loader_files(draft: Draft) -> FileChanges:
    """Returns the adapter's files that replace the base's, and gives the draft's config their token ids."""
    checkpoint = draft.source.checkpoint
    adapter = draft.adapter
    origin = checkpoint.origin
    if checkpoint.is_file or checkpoint.root:
        return FileChanges()
    for file in adapter.loader_files:
        if adapter.folder.size(file) is None:
            raise broken_file(adapter.folder.label(file), "it is a link to a file that is not there")
        if links_to_private_file(adapter.folder, file):
            raise broken_file(adapter.folder.label(file), "it is a link to a private file")
    is_beside = isinstance(origin, Folder) and origin.path == adapter.folder.path
    files = _Files(draft, _Side(origin, list(origin.files)), _Side(adapter.folder, adapter.loader_files))
    if is_beside:
        files.hidden |= {CONFIG, WEIGHTS, PICKLE}
    elif adapter.loader_files:
        files.replace_tokenizer()
        files.replace_templates()
        files.replace_processor()
        draft.notes.append(f"Taken from the adapter's folder: {', '.join(adapter.loader_files)}.")
    files.fit_token_ids()
    return FileChanges(adapter.loader_files, files.written, files.hidden)


class _Files:
    def __init__(self, draft: Draft, base: _Side, own: _Side) -> None:
        self.draft = draft
        self.base = base
        self.own = own
        self.written = dict[str, bytes]()
        self.hidden = set[str]()

    def replace_tokenizer(self) -> None:
        """Loaders prefer one file to another, so the base's go unless they say the same as the adapter's."""
        if SETTINGS in self.own.files:
            self.hidden.add(SPECIAL_TOKENS)
        elif SPECIAL_TOKENS in self.own.files and SETTINGS in self.base.files:
            special = self.own.document(SPECIAL_TOKENS)
            texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in special.items()}
            self.written[SETTINGS] = dump_json(self.base.document(SETTINGS) | texts)
        if self.own.vocabularies:
            is_comparable = FAST in self.own.files and FAST in self.base.files
            if not is_comparable or self.own.token_ids != self.base.token_ids:
                self.hidden |= {*self.base.vocabularies, ADDED_TOKENS}
        self._refuse_tokens_without_rows()
        if FAST in self.own.files:
            self._reset_length_limits()

    def _reset_length_limits(self) -> None:
        """A tokenizer saves the truncation and padding of its last call, which would cut the prompts of its users."""
        document = self.own.parsed(FAST)
        base = self.base.parsed(FAST) if FAST in self.base.files else {}
        usual = {key: base.get(key) for key in ("truncation", "padding")}
        if any(document.get(key) != value for key, value in usual.items()):
            self.written[FAST] = dump_json(document | usual)
            self.draft.notes.append(f"The truncation and padding that training left in {FAST} are reset.")

    def _refuse_tokens_without_rows(self) -> None:
        rows = next((each["vocab_size"] for each in reversed(self.draft.sections) if "vocab_size" in each), None)
        if type(rows) is not int:
            return
        for token, number in self.own.token_ids.items():
            # Some base models have such tokens themselves, for images or sound.
            if number >= rows and self.base.token_ids and token not in self.base.token_ids:
                problem = f"its tokenizer adds {token!r:.60} as token {number:,}, and the embedding has {rows:,} rows"
                raise self.draft.misfit(problem, f"{SAVE_EMBEDDINGS}, or remove its tokenizer if it needs no new token")

    def replace_templates(self) -> None:
        own, base = self.own, self.base
        if not own.template_files and not own.inline_templates:
            if SETTINGS in own.files and not base.template_files:
                self.written |= base.inline_templates
            return
        self.hidden |= base.template_files
        if base.template_files and not own.template_files:  # a processor does not read the tokenizer's config
            self.written |= own.inline_templates
        if SETTINGS not in own.files and base.inline_templates:
            self._write_without(SETTINGS, ["chat_template"])
            if own.template_files == {PROCESSOR_TEMPLATE}:
                self.written[TEMPLATE] = str(own.document(PROCESSOR_TEMPLATE).get("chat_template")).encode()
        if PROCESSOR not in own.files:
            self._write_without(PROCESSOR, ["chat_template"])

    def replace_processor(self) -> None:
        for file, keys in PREPROCESSORS.items():
            if not self.own.document(PROCESSOR).keys().isdisjoint(keys):
                self.hidden.add(file)
            elif file in self.own.files and PROCESSOR not in self.own.files:
                self._write_without(PROCESSOR, list(keys))

    def _write_without(self, file: str, keys: list[str]) -> None:
        """Keeps one of the base's documents, but for settings that the adapter has in another file."""
        document = parse_json(self.written[file], file) if file in self.written else self.base.document(file)
        if not document.keys().isdisjoint(keys):
            self.written[file] = dump_json({key: value for key, value in document.items() if key not in keys})

    def fit_token_ids(self) -> None:
        """As transformers' Trainer does, but only for special tokens that the adapter's tokenizer has changed."""
        draft = self.draft
        generation = self.base.document(GENERATION)
        fitted = dict(generation)
        for kind in ("bos", "eos", "pad"):
            key = f"{kind}_token_id"
            token = self.own.special_token(kind) or self.base.special_token(kind)
            # A decoder that classifies finds the end of each text by its padding.
            is_needed = kind == "pad" and draft.head and all(each.get(key) is None for each in draft.sections)
            if not isinstance(token, str) or not (is_needed or self._is_changed(kind, token)):
                continue
            number = self.own.token_ids.get(token, self.base.token_ids.get(token))
            if number is None:
                raise draft.misfit(
                    f"its {kind}_token is {token!r:.60}, and no {FAST} gives that token's number for the config",
                    "Load its tokenizer with transformers, and save it into the adapter's folder again",
                )
            for section in [each for each in draft.sections if key in each] or draft.sections[-1:]:
                is_list = kind == "eos" and isinstance(section.get(key), list)
                section[key] = _with_stop(section[key], number) if is_list else number
            fitted[key] = _with_stop(generation.get(key), number) if kind == "eos" else number
        if draft.head and draft.class_name != draft.model.class_name:
            self.hidden.add(GENERATION)
        elif generation and fitted != generation and GENERATION not in self.own.files:
            fitted.pop("_from_model_config", None)
            self.written[GENERATION] = dump_json(fitted)

    def _is_changed(self, kind: str, token: str) -> bool:
        if token != self.base.special_token(kind):
            return True
        number = self.own.token_ids.get(token)
        return number is not None and number != self.base.token_ids.get(token, number)


def _with_stop(stops: object, number: int) -> int | list[int]:
    """The base's stop tokens still end a text."""
    earlier = stops if isinstance(stops, list) else [stops]
    others = [stop for stop in earlier if type(stop) is int and stop != number]
    return [number, *others] if others else number
