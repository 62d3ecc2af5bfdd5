"""What a file's name says of it: that loaders or readers of a model use it, or that it is private."""

import os
import posixpath
import re

from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.io.origin import Origin


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_CONFIG = _any_of(
    r"(?:config|configuration|params|modules|(?:modular_)?model_index|speaker_embeddings_path)\.json",
    r"config_(?:sentence_transformers|setfit)\.json",
    r"(?:adapter|generation|guider|scheduler|modular|router|open_clip|sentence_\w+)_config\.json",
    r"\w*(?:tokenizer|processor|extractor)_config\.json",
    r"(?:decision|decision_config|judge_config)\.json",
    r"qconvert-transform\.json",  # it holds of the model's weights in any layout
)
_TOKENIZER = _any_of(
    r"(?:tokenizer|tekken|special_tokens_map|added_tokens|chat_template)\.json",
    r".*vocab.*\.(?:json|txt|bpe)",
    r".*\.(?:model(?:\.v\w+)?|tiktoken|spm|tokenizer|vocab|jinja2?)",
    r"(?:merges|dict(?:\.\w+)?|system_prompt)\.txt|bpe\.codes",
    r"(?:normalizer|emoji|byte_maps|word_shape|word_pronunciation|alphabet)\.json",
)
_CODE = _any_of(
    r"(?:modeling|modular|configuration|tokenization|feature_extraction|(?:image_|video_|audio_)?processing)_\w+\.py",
    r"(?:handler|pipeline|\w*(?:tool|reasoning)\w*_parser)\.py",  # for Inference Endpoints, diffusers and vLLM
    r"model_head\.pkl",  # SetFit's classifier
)
CARD = _any_of(r"(?:readme|model_?card)(?:[._-][a-z]{2}(?:[_-][a-z]{2,4})?)?(?:\.(?:md|txt|rst))?")
_LEGAL = _any_of(
    r".*(?:licen[cs]e|copying|copyright|attribution|third.?party|use.?policy|terms.?of.?use|eula|许可|协议).*",
    r"(?:.*[._-])?notices?(?:\.\w+)?",
    r"(?:authors|patents|citation|acknowledge?ments|security|bias|explainability|privacy|safety|disclaimer)(?:\.\w+)?",
)
# A licence's name may also end in its version, its kind or its language.
_PROSE = _any_of(
    r"[^.]*",
    r".*\.(?:md|txt|rst|pdf|html?|rtf|docx?|cff|bib|\d+|apache.*|mit|bsd|gpl|lgpl|lesser|code|model|weights|en|zh|cn)",
)
_VOICES = _any_of(r".*(?:speaker|voice).*\.np[yz]")
_SUBMODEL_CONFIG = _any_of(r"(?:\w*config|hyperparams)\.(?:json|ya?ml)")
# Loaders read all that these hold.
_WHOLE_FOLDER = _any_of(r"custom_generate/[^/]+\.(?:py|txt)", r"language_model/(?:attrs\.json|unigrams\.txt|.*\.arpa)")
_LICENSE_FOLDER = _any_of(r"(?:third.?party.)?licen[cs]es?/")
_LOADED_FOLDER = _any_of(r"(?:[^/]*(?:tokenizer|processor|extractor|chat_templates?|scheduler)[^/]*/)+")

_SECRET = _any_of(
    r"(?:.*[._-])?(?:token|(?:api|access)?keys?|secrets?|credentials?|passwords?|passwd|netrc)(?:\.[^.]*)?",
    r"id_(?:rsa|dsa|ecdsa|ed25519).*|service.account.*|shadow",
    r".*\.(?:env|pem|key|p12|pfx)",
)
_SECRET_FOLDERS = {".ssh", ".aws", ".azure", ".docker", ".gnupg", ".kube", ".config", "secrets"}
_DATA = _any_of(
    r"(?:.*[._-])?(?:train|training|eval|test|val|valid|validation|dataset|cached?)(?:[._-].*)?",
    r".*\.(?:log|out|err|parquet|arrow)",
)
_DATA_SET_SUFFIXES = (".jsonl", ".csv", ".parquet", ".log")
_DATA_FOLDER = _any_of(
    r"(?:.*[._-])?(?:data|datasets?|train|training|evals?|logs?|cache|outputs?|results|private|secrets)(?:[._-].*)?"
)


def is_used(file: str, in_model_folder: bool) -> bool:
    """Returns whether loaders or readers look for a file of this name.

    `in_model_folder` says that it lies at the top or under a submodel's folder. The files that a model's own files
    name are found by `file_references`.
    """
    folder, name = posixpath.split(file)
    if is_secret(name):
        return False
    if _WHOLE_FOLDER.fullmatch(file):
        return True
    if _LICENSE_FOLDER.match(file):
        return _PROSE.fullmatch(name) is not None
    if not in_model_folder and (lies_among_data(file) or not _LOADED_FOLDER.fullmatch(f"{folder}/")):
        return False
    if _CONFIG.fullmatch(name) or _CODE.fullmatch(name) or CARD.fullmatch(name):
        return True
    if _LEGAL.fullmatch(name) and _PROSE.fullmatch(name):
        return True
    if is_data(name):
        return False
    if _TOKENIZER.fullmatch(name):
        return True
    if _SUBMODEL_CONFIG.fullmatch(name):
        return bool(folder) or names_a_part(name)
    return _VOICES.fullmatch(name) is not None


def is_config(name: str) -> bool:
    """Returns whether a name is that of a JSON config, of a model or of anything that loads with it."""
    return name.endswith("config.json") or _CONFIG.fullmatch(name) is not None


def is_secret(name: str) -> bool:
    """Returns whether a name is hidden, or is that of a key, a token or a password file."""
    return name.startswith(".") or _SECRET.fullmatch(name) is not None


def is_data(name: str) -> bool:
    """Returns whether a name is that of a data set, a cache or a log."""
    return _DATA.fullmatch(name) is not None


def lies_among_data(file: str) -> bool:
    """Returns whether any folder above a file is named as one for data, logs or results."""
    folders = file.split("/")[:-1]
    return any(_DATA_FOLDER.fullmatch(folder) for folder in folders)


def links_to_private_file(origin: Origin, file: str) -> bool:
    """Returns whether a file is a link that gives a secret or a data set a harmless name."""
    path = origin.label(file)
    if not origin.is_local or not os.path.islink(path):
        return False
    target_folder, target_name = os.path.split(os.path.realpath(path))
    if os.path.basename(target_folder) in _SECRET_FOLDERS:
        return True
    if target_name == posixpath.basename(file):
        return False
    target_suffix = os.path.splitext(target_name)[1]
    is_disguised_data = target_name.endswith(_DATA_SET_SUFFIXES) and not file.endswith(target_suffix)
    return is_secret(target_name) or is_disguised_data
