"""The files that a model's own files name: by a config's values, by code's imports and literals, by a card's links."""

import ast
import json
import posixpath
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from qconvert.checkpoint.allow_list import CARD, is_config, is_data, is_secret, lies_among_data
from qconvert.checkpoint.contents import folder_of, is_weights
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.origin import Origin

# What a card may show or link to for its readers.
_SHOWN = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".mp4", ".webm", ".wav", ".mp3", ".flac")
_LINKED = (*_SHOWN, ".pdf", ".md")
_LINK = re.compile(
    r"\]\(\s*<?([^()<>\"\n]{1,1024})"  # [text](target "title")
    r"|\]:[ \t]*<?([^<>\"\n]{1,1024})"  # [label]: target
    r"|\b(?:src|srcset|href|poster|url|thumbnail)\s{0,8}[=:]\s{0,8}[\"']?([^\"'<>\n]{1,1024})",  # HTML, front matter
    re.IGNORECASE,
)
_TRAINING_KEY = re.compile(r"(?<!pre)train|data|eval|valid|test|log|output|deepspeed|resume")
_SAMPLE_FOLDERS = ("image", "images", "audio", "video", "videos")  # also common keys in a multimodal model's code


def referenced(origin: Origin, start: Iterable[str], others: Collection[str]) -> set[str]:
    """Those of `others` that the files in `start` name, directly or through each other."""
    left = set(others)
    queue = list(start)
    for file in queue:
        found = left.intersection(_named_by(origin, file, left)) if left else set()
        left -= found
        queue += sorted(found)
    return set(others) - left


def _named_by(origin: Origin, file: str, others: Collection[str]) -> Iterator[str]:
    name = posixpath.basename(file)
    if name.endswith(".py"):
        yield from _named_by_code(file, read_small(origin, file), others)
    elif is_config(name):
        yield from (path for path in _named_by_config(file, read_small(origin, file)) if not is_weights(path))
    elif (CARD.fullmatch(name) or name.endswith(".md")) and any(other.lower().endswith(_LINKED) for other in others):
        yield from _named_by_card(file, read_small(origin, file))


def read_small(origin: Origin, file: str) -> bytes:
    """A config, code or a card. Empty if it is too large for one or cannot be read, which the gate reports."""
    size = origin.size(file)
    if not size or size > limits.CONFIG_BYTES:
        return b""
    try:
        return origin.read(file, 0, size)
    except InputError:
        return b""


def _beside(file: str, relative: str) -> str:
    return posixpath.normpath(folder_of(file) + relative)


def _is_private(file: str) -> bool:
    name = posixpath.basename(file)
    return is_secret(name) or is_data(name)


def _named_by_card(file: str, content: bytes) -> Iterator[str]:
    for link in _LINK.finditer(content.decode(errors="replace")):
        written = (link[1] or link[2] or link[3]).strip()
        for target in (written, written.partition(" ")[0]):  # a space starts a title, or is part of the name
            path = _beside(file, unquote(re.split("[?#]", target)[0]).lstrip("/"))
            if path.lower().endswith(_LINKED) and not is_secret(posixpath.basename(path)):
                yield path


def _named_by_config(file: str, content: bytes) -> Iterator[str]:
    try:
        strings = list(_strings(json.loads(content), ()))
    except (ValueError, RecursionError):
        return
    for keys, value in strings:
        module, _, attribute = value.rpartition(".")
        if module and ("auto_map" in keys or attribute[:1].isupper()):
            yield from _module_files(folder_of(file), module)
        if file.endswith("model_index.json") and keys:  # a component is [module, class]
            yield from (f"{keys[0]}/{value}.py", f"{value}.py")
        if not any(_TRAINING_KEY.search(key) for key in keys):
            # A tokenizer's config may name its files by where they lay when it was saved.
            paths = (_beside(file, value), value, _beside(file, posixpath.basename(value)))
            yield from (path for path in paths if not _is_private(path) and not lies_among_data(path))


def _strings(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in a JSON document, with the keys that lead to it."""
    if isinstance(node, str):
        yield keys, node
    elif isinstance(node, list):
        for item in node:
            yield from _strings(item, keys)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key not in ("quantization_config", "added_tokens_decoder", "id2label"):
                yield from _strings(value, (*keys, key))


def _module_files(folder: str, module: str) -> Iterator[str]:
    """The files that importing a dotted name from this folder may run."""
    path = folder
    for word in module.split("."):
        path += f"{word}/"
        yield f"{path}__init__.py"
    yield f"{path[:-1]}.py"


def _named_by_code(file: str, content: bytes, others: Collection[str]) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(content)))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return
    words = set[str]()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imported(file, node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.update(word.lstrip("*") for word in node.value.split("/"))
            if re.fullmatch(r"\.\w[\w.]*", node.value):  # as import_module takes it
                yield from _module_files(folder_of(file), node.value[1:])
    for other in others:
        if _is_spelled(other.removeprefix(folder_of(file)), words) and not _is_private(other):
            yield other
    yield _beside(file, "requirements.txt")


def _imported(file: str, node: ast.Import | ast.ImportFrom) -> Iterator[str]:
    modules = [alias.name for alias in node.names]
    level = 0
    if isinstance(node, ast.ImportFrom):
        level = node.level
        if node.module:
            modules = [node.module, *(f"{node.module}.{name}" for name in modules)]
    if level:
        folders = [folder_of(_beside(file, "../" * (level - 1) + "__init__.py"))]
    else:
        folders = [folder_of(file), ""]
        modules = [module for module in modules if module.partition(".")[0] not in sys.stdlib_module_names]
    for folder in folders:
        for module in modules:
            yield from _module_files(folder, module)


def _is_spelled(path: str, words: Collection[str]) -> bool:
    """Whether code with these literals can build the path: from all its names, or from its folder and suffix."""
    *folders, name = path.split("/")
    if not all(folder in words for folder in folders):
        return False
    if name in words:
        return True
    is_any_of_its_folder = bool(folders) and posixpath.splitext(name)[1] in words and "." in name
    return is_any_of_its_folder and folders[-1] not in _SAMPLE_FOLDERS and not lies_among_data(path)
