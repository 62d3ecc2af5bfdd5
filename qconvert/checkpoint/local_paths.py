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
# Their values may look like paths, as the label "/m/09x0r" and the token "/think" do.
_TEXT_KEY = re.compile(r"(?:label|tokens?$|added_tokens|template|prompt|ignore|exclude|targets)(?!.*(?:path|file|dir))")
# Loaders fetch a part of the model from where these point.
_LOADED_KEY = re.compile(
    r"(?:.*_)?(?:tower|encoder|backbone|tokenizer|codec|vocoder|vae|(?:text|vision|audio|language)_model)"
    r"(?:_(?:id|name|path|name_or_path))?"
)


def is_local_path(text: str) -> bool:
    """Whether the whole text is an absolute path, or one that leads out of its folder."""
    return _PATH.fullmatch(text) is not None


def repository_of(path: str) -> str | None:
    """The Hub id of a snapshot in the Hub's cache."""
    found = _SNAPSHOT.search(path)
    return f"{found[1]}/{found[2]}" if found else None


def public_name(path: str) -> str:
    """The Hub id of a cached snapshot, or else the path's last name."""
    return repository_of(path) or re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def public_text(text: str) -> str:
    """Prose, with each local path cut to its public name, and no Hub token."""
    return _HUB_TOKEN.sub("hf_...", _IN_TEXT.sub(lambda found: public_name(found[0]), text))


def public_metadata(value: str) -> str:
    """An entry of a shard's header, which may be a path, prose or JSON."""
    return public_name(value) if is_local_path(value) else public_text(value)


def public_config(config: Any, key: str = "") -> Any:
    """A copy of a JSON document with no local path, but for those that `loaded_paths` gives, and no Hub token."""
    if isinstance(config, dict):
        kept = {name: value for name, value in config.items() if not _is_dropped(name, value)}
        return {name: value if _TEXT_KEY.search(name) else public_config(value, name) for name, value in kept.items()}
    if isinstance(config, list):
        return [public_config(item, key) for item in config]
    if not isinstance(config, str) or not ("/" in config or "\\" in config):
        return config
    if key in _ORIGIN_KEYS:
        return config if is_hub_id(config) else repository_of(config) or ""
    if not _is_path_setting(key, config):
        return config
    if _LOADED_KEY.fullmatch(key):
        return repository_of(config) or config
    return public_name(config)


def loaded_paths(config: Any, key: str = "") -> Iterator[str]:
    """The keys whose value is a local path from which loaders take a part of the model."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield from loaded_paths(value, name)
    elif isinstance(config, str) and _LOADED_KEY.fullmatch(key) and is_local_path(config):
        yield key


def _is_path_setting(key: str, value: str) -> bool:
    return is_local_path(value) and bool(_PATH_KEY.search(key) or _LOADED_KEY.fullmatch(key) or _IN_TEXT.match(value))


def _is_dropped(key: str, value: Any) -> bool:
    """A token, or where a tokenizer's files lay when it was saved. Loaders find those by their names."""
    if not isinstance(value, str):
        return False
    is_tokenizer_file = re.fullmatch(r"(?:tokenizer|vocab|merges|special_tokens_map|added_tokens)_file", key)
    return bool(_HUB_TOKEN.fullmatch(value) or (is_tokenizer_file and is_local_path(value)))
