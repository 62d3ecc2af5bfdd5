"""The files that a model's own files name: by a config's values, by code's imports and literals, by a card's links."""

import ast
import json
import posixpath
import re
import sys
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from qconvert.checkpoint.allow_list import CARD, is_config, is_data, is_secret, lies_among_data
from qconvert.checkpoint.components import PIPELINE_FILE
from qconvert.checkpoint.contents import folder_of, is_weights
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.origin import Origin

# What a card may show or link to for its readers.
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".mp4", ".webm", ".wav", ".mp3", ".flac")
_LINKED = (*_MEDIA, ".pdf", ".md")
_LINK = re.compile(
    r"\]\(\s*<?([^()<>\"\n]{1,1024})"  # [text](target "title")
    r"|\]:[ \t]*<?([^<>\"\n]{1,1024})"  # [label]: target
    r"|\b(?:src|srcset|href|poster|url|thumbnail)\s{0,8}[=:]\s{0,8}[\"']?([^\"'<>\n]{1,1024})",  # HTML, front matter
    re.IGNORECASE,
)
_TRAINING_KEY = re.compile(r"(?<!pre)train|data|eval|valid|test|log|output|deepspeed|resume")
_SAMPLE_FOLDERS = ("image", "images", "audio", "video", "videos")  # also common keys in a multimodal model's code
_KEYS_WITHOUT_FILES = ("quantization_config", "added_tokens_decoder", "id2label")
_RELATIVE_MODULE = re.compile(r"\.\w[\w.]*")  # as `import_module` takes it


def referenced_files(origin: Origin, start: Iterable[str], candidates: Collection[str]) -> set[str]:
    """Returns those of `candidates` that the files in `start` name, directly or through each other."""
    unreferenced = set(candidates)
    queue = deque(start)
    while queue and unreferenced:
        named = unreferenced.intersection(_named_by(origin, queue.popleft(), unreferenced))
        unreferenced -= named
        queue.extend(sorted(named))
    return set(candidates) - unreferenced


def read_small(origin: Origin, file: str) -> bytes:
    """Returns the content of a config, a card or code.

    It is empty if the file is too large for one or cannot be read, which the checks of side files report.
    """
    size = origin.size(file)
    if not size or size > limits.CONFIG_BYTES:
        return b""
    try:
        return origin.read(file, 0, size)
    except InputError:
        return b""


def _named_by(origin: Origin, file: str, candidates: Collection[str]) -> Iterator[str]:
    """Yields the paths that one file may name. Many of them will not exist."""
    name = posixpath.basename(file)
    if name.endswith(".py"):
        yield from _named_by_code(file, read_small(origin, file), candidates)
    elif is_config(name):
        for path in _named_by_config(file, read_small(origin, file)):
            if not is_weights(path):
                yield path
    elif CARD.fullmatch(name) or name.endswith(".md"):
        is_worth_reading = any(candidate.lower().endswith(_LINKED) for candidate in candidates)
        if is_worth_reading:
            yield from _named_by_card(file, read_small(origin, file))


def _beside(file: str, relative: str) -> str:
    """Resolves a path that is relative to a file's folder."""
    return posixpath.normpath(folder_of(file) + relative)


def _is_private(file: str) -> bool:
    name = posixpath.basename(file)
    return is_secret(name) or is_data(name)


def _named_by_card(file: str, content: bytes) -> Iterator[str]:
    """Yields the media and documents that a Markdown file shows or links to."""
    for link in _LINK.finditer(content.decode(errors="replace")):
        written = (link[1] or link[2] or link[3]).strip()
        for target in (written, written.partition(" ")[0]):  # a space starts a title, or is part of the name
            without_query = re.split("[?#]", target)[0]
            path = _beside(file, unquote(without_query).lstrip("/"))
            if path.lower().endswith(_LINKED) and not is_secret(posixpath.basename(path)):
                yield path


def _named_by_config(file: str, content: bytes) -> Iterator[str]:
    """Yields what each string in a JSON config may stand for: the code of a class, or a file."""
    try:
        strings = list(_strings(json.loads(content), keys=()))
    except (ValueError, RecursionError):
        return
    for keys, value in strings:
        module, _, attribute = value.rpartition(".")
        if module and ("auto_map" in keys or attribute[:1].isupper()):
            yield from _module_files(folder_of(file), module)
        if file.endswith(PIPELINE_FILE) and keys:  # a component is [module, class]
            yield f"{keys[0]}/{value}.py"
            yield f"{value}.py"
        if any(_TRAINING_KEY.search(key) for key in keys):
            continue
        # A tokenizer's config may name its files by where they lay when it was saved.
        for path in (_beside(file, value), value, _beside(file, posixpath.basename(value))):
            if not _is_private(path) and not lies_among_data(path):
                yield path


def _strings(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each string in a JSON document, after the keys that lead to it."""
    if isinstance(node, str):
        yield keys, node
    elif isinstance(node, list):
        for item in node:
            yield from _strings(item, keys)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key not in _KEYS_WITHOUT_FILES:
                yield from _strings(value, (*keys, key))


def _module_files(folder: str, module: str) -> Iterator[str]:
    """Yields the files that importing a dotted name from this folder may run."""
    package = folder
    for word in module.split("."):
        package += f"{word}/"
        yield f"{package}__init__.py"
    yield package.removesuffix("/") + ".py"


def _named_by_code(file: str, content: bytes, candidates: Collection[str]) -> Iterator[str]:
    """Yields what Python code imports, the candidates that its string literals can spell, and its requirements."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(content)))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return
    folder = folder_of(file)
    words: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imported_files(file, node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.update(word.lstrip("*") for word in node.value.split("/"))
            if _RELATIVE_MODULE.fullmatch(node.value):
                yield from _module_files(folder, node.value.removeprefix("."))
    for candidate in candidates:
        if _can_be_spelled(candidate.removeprefix(folder), words) and not _is_private(candidate):
            yield candidate
    yield _beside(file, "requirements.txt")


def _imported_files(file: str, statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    """Yields the files that one import statement in a file may run."""
    modules = [alias.name for alias in statement.names]
    leading_dots = 0
    if isinstance(statement, ast.ImportFrom):
        leading_dots = statement.level
        if statement.module:
            submodules = [f"{statement.module}.{name}" for name in modules]
            modules = [statement.module, *submodules]
    if leading_dots:
        package_file = _beside(file, "../" * (leading_dots - 1) + "__init__.py")
        folders = [folder_of(package_file)]
    else:
        folders = [folder_of(file), ""]
        modules = [module for module in modules if module.partition(".")[0] not in sys.stdlib_module_names]
    for folder in folders:
        for module in modules:
            yield from _module_files(folder, module)


def _can_be_spelled(path: str, words: Collection[str]) -> bool:
    """Returns whether code with these literals can build a path: from all its names, or from its folders and suffix."""
    *folders, name = path.split("/")
    if not all(folder in words for folder in folders):
        return False
    if name in words:
        return True
    if not folders or folders[-1] in _SAMPLE_FOLDERS or lies_among_data(path):
        return False
    suffix = posixpath.splitext(name)[1]
    return "." in name and suffix in words
