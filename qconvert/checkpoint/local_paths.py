"""Taking the paths of the machine that made a model, and its Hub tokens, out of what is released."""

import re
from collections.abc import Iterator
from typing import Any

from qconvert.checkpoint.hub_ids import is_hub_id

_ROOTS = r"home\d?|Users|root|mnt|media|data\d*|tmp|scratch|workspace|work|content|kaggle|nfs|nas|lustre|gpfs|fsx|raid"
_PATH_CHARACTER = r"""[^\s"'`<>()\[\]{},;:|*]"""
# In prose, only a path from one of the usual roots is known for one. After a colon, it is inside a container.
_IN_TEXT = re.compile(
    rf"(?:(?<![\w./:~$}}-])|(?<=adapter:)|(?<=finetune:)|(?<=file://))"
    rf"(?:/(?:{_ROOTS})/|[A-Z]:\\{{1,2}}(?=\w\w)){_PATH_CHARACTER}+(?<![\\/.])"
)
_PATH = re.compile(r"(?:file://)?(?:~?/|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\)[^\n]*\w[^\n]*")
_SNAPSHOT = re.compile(r"[/\\]models--([\w.-]+?)--([\w.-]+)[/\\]+snapshots[/\\]+\w+[/\\]*$")
_HUB_TOKEN = re.compile(r"\bhf_(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{34}\b")

_ORIGIN_KEYS = ("_name_or_path", "name_or_path", "base_model_name_or_path")  # where it was loaded from
_PATH_KEY = re.compile(r"path|file|dir|folder|root|ckpt|checkpoint|data|model|tower|encoder|backbone|pretrain|resume")
_TOKENIZER_FILE_KEY = re.compile(r"(?:tokenizer|vocab|merges|special_tokens_map|added_tokens)_file")
# Their values may look like paths, as the label "/m/09x0r" and the token "/think" do.
_TEXT_KEY = re.compile(r"(?:label|tokens?$|added_tokens|template|prompt|ignore|exclude|targets)(?!.*(?:path|file|dir))")
# Loaders fetch a part of the model from where these point.
_LOADED_KEY = re.compile(
    r"(?:.*_)?(?:tower|encoder|backbone|tokenizer|codec|vocoder|vae|(?:text|vision|audio|language)_model)"
    r"(?:_(?:id|name|path|name_or_path))?"
)


def is_local_path(text: str) -> bool:
    """Returns whether the whole text is an absolute path, or one that leads out of its folder."""
    return _PATH.fullmatch(text) is not None


def repository_of(path: str) -> str | None:
    """Returns the Hub id of a snapshot in the Hub's cache, or None for any other path."""
    snapshot = _SNAPSHOT.search(path)
    return f"{snapshot[1]}/{snapshot[2]}" if snapshot else None


def public_name(path: str) -> str:
    """Returns the Hub id of a cached snapshot, or else the path's last name."""
    names = re.split(r"[/\\]", path.rstrip("/\\"))
    return repository_of(path) or names[-1]


def public_text(text: str) -> str:
    """Returns prose with each local path cut to its public name, and each Hub token masked."""
    without_paths = _IN_TEXT.sub(lambda path: public_name(path[0]), text)
    return _HUB_TOKEN.sub("hf_...", without_paths)


def public_metadata(value: str) -> str:
    """Returns the public form of a value in a shard's metadata, which may be a path, prose or JSON."""
    return public_name(value) if is_local_path(value) else public_text(value)


def public_config(config: Any, key: str = "") -> Any:
    """Returns a copy of a JSON document with no Hub token, and no local path but those that `loaded_paths` gives.

    `key` is the one under which this part of the document stands.
    """
    if isinstance(config, dict):
        public = {}
        for name, value in config.items():
            if not _is_dropped(name, value):
                public[name] = value if _TEXT_KEY.search(name) else public_config(value, name)
        return public
    if isinstance(config, list):
        return [public_config(item, key) for item in config]
    if isinstance(config, str):
        return _public_setting(key, config)
    return config


def _public_setting(key: str, value: str) -> str:
    """Returns what a release says in place of one string of a config."""
    if "/" not in value and "\\" not in value:
        return value
    if key in _ORIGIN_KEYS:
        if is_hub_id(value):
            return value
        return repository_of(value) or ""
    if not _is_path_setting(key, value):
        return value
    if _LOADED_KEY.fullmatch(key):
        return repository_of(value) or value
    return public_name(value)


def loaded_paths(config: Any, key: str = "") -> Iterator[str]:
    """Yields the keys whose value is a local path from which loaders take a part of the model."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield from loaded_paths(value, name)
    elif isinstance(config, str) and _LOADED_KEY.fullmatch(key) and is_local_path(config):
        yield key


def _is_path_setting(key: str, value: str) -> bool:
    """Returns whether a value that looks like a local path is one, by its key or by its first folder."""
    if not is_local_path(value):
        return False
    return bool(_PATH_KEY.search(key) or _LOADED_KEY.fullmatch(key) or _IN_TEXT.match(value))


def _is_dropped(key: str, value: Any) -> bool:
    """Returns whether a setting is a Hub token, or where a tokenizer's file lay. Loaders find those by name."""
    if not isinstance(value, str):
        return False
    if _HUB_TOKEN.fullmatch(value):
        return True
    return _TOKENIZER_FILE_KEY.fullmatch(key) is not None and is_local_path(value)
